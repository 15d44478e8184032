//! Higher derivatives of any function of many tensors, along one line through all of them.

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor, Var};
use candle_layers::autograd::{grad, grad_many, no_grad};
use candle_layers::functional::{add, cat, mul, reshape};

use super::{check_close, place, random, values};

/// Moves each tensor that it is given by `position` times a seeded direction.
pub struct Line {
    position: Tensor,
    seed: u64,
    moved: Vec<Tensor>,
}

/// From a line to outputs that depend on its position.
pub type Function<'a> = &'a dyn Fn(&mut Line) -> Result<Vec<Tensor>>;

impl Line {
    pub fn moved(&mut self, start: &Tensor) -> candle_core::Result<Tensor> {
        let moved = add(start, &mul(&self.pattern_like(start), &self.position)?)?;
        self.moved.push(moved.clone());
        Ok(moved)
    }

    fn pattern_like(&mut self, like: &Tensor) -> Tensor {
        self.seed += 1;
        place(&random(like.shape(), 1000 + self.seed), like.device(), like.dtype())
    }

    /// A line at `position`, and terms whose sum is a loss of the outputs of `function`.
    fn terms(function: Function, position: &Tensor, seed: u64) -> Result<(Self, Tensor)> {
        let mut line = Self { position: Var::from_tensor(position)?.into_inner(), seed: 100 * seed, moved: Vec::new() };
        let mut terms = Vec::new();
        for output in function(&mut line)?.iter().filter(|output| output.track_op()) {
            // With a cube, the gradient that enters each backward pass has two derivatives of its own.
            let shifted = add(output, line.pattern_like(output))?;
            terms.push(reshape(&mul(&mul(&shifted, &shifted)?, output)?, output.elem_count())?);
        }
        Ok((line, cat(&terms, 0)?))
    }
}

/// That loss, and its first three derivatives by the position.
pub fn derivatives(function: Function, position: f64, device: &Device, dtype: DType) -> Result<[f64; 4]> {
    let (line, mut latest) = Line::terms(function, &place(&Tensor::new(position, &Device::Cpu)?, device, dtype), 0)?;
    let mut all = [values(&latest).iter().sum(); 4];
    for derivative in &mut all[1..] {
        [latest] = grad(&latest, [&line.position])?;
        *derivative = values(&latest)[0];
    }
    Ok(all)
}

/// The gradients of the loss's first and of its second derivative by the position, for all the tensors that move.
pub fn higher_gradients(function: Function, seed: u64, device: &Device, dtype: DType) -> Result<Vec<f64>> {
    let (line, mut latest) = Line::terms(function, &Tensor::zeros((), dtype, device)?, seed)?;
    let mut all = Vec::new();
    for _ in 0..2 {
        [latest] = grad(&latest, [&line.position])?;
        all.extend(no_grad(|| grad_many(&latest, &line.moved))?.iter().flat_map(values));
    }
    Ok(all)
}

/// Holds each of three derivatives to the central difference of the one before, in f64, and the first to the fused
/// backward pass too.
pub fn check_derivatives(function: Function) -> Result<()> {
    // Away from the start, whose values may tie or lie at kinks.
    const POSITION: f64 = 0.003;
    const STEP: f64 = 1e-7;
    let at = |position| derivatives(function, position, &Device::Cpu, DType::F64);
    let [below, here, above] = [at(POSITION - STEP)?, at(POSITION)?, at(POSITION + STEP)?];
    ensure!(here.iter().all(|derivative| derivative.is_finite()), "the derivatives are {here:?}");
    for order in 1..=3 {
        let difference = (above[order - 1] - below[order - 1]) / (2.0 * STEP);
        // The difference loses seven digits of what it subtracts.
        let rounding = 1e-7 * here[order - 1].abs().max(1.0);
        check_close(&[here[order]], &[difference], 1e-6, rounding).with_context(|| format!("derivative {order}"))?;
    }

    let (line, terms) = Line::terms(function, &Tensor::new(POSITION, &Device::Cpu)?, 0)?;
    let [fused] = no_grad(|| grad(&terms, [&line.position]))?;
    check_close(&[here[1]], &values(&fused), 1e-10, 1e-10).context("the fused backward pass")
}
