//! One function on one set of operands.

use anyhow::{Context, Result, ensure};
use candle_core::Tensor;
use candle_layers::functional as f;
use candle_layers::testing::isolate_backward;
use serde::Serialize;

use crate::common::turns::Step;
use crate::operand::{Draws, Operand, Values};

pub type Call = fn(&[Tensor]) -> candle_core::Result<Tensor>;

#[derive(Serialize)]
pub struct Cell {
    pub name: &'static str,
    #[serde(skip)]
    call: Call,
    operands: Vec<Operand>,
    has_backward: bool,
}

impl Cell {
    pub fn new(name: &'static str, call: Call, operands: Vec<Operand>) -> Self {
        Self { name, call, operands, has_backward: true }
    }

    pub fn forward(name: &'static str, call: Call, operands: Vec<Operand>) -> Self {
        Self { name, call, operands, has_backward: false }
    }

    pub fn step(&self, draws: &Draws) -> Result<Step> {
        let inputs = self.operands.iter().enumerate().map(|(seed, one)| one.make(draws, seed, self.has_backward));
        let inputs: Vec<Tensor> = inputs.collect::<Result<_, _>>()?;
        let Self { name, call, .. } = *self;
        if !self.has_backward {
            return Ok(Box::new(move || Ok(call(&inputs).map(drop)?)));
        }
        let output = call(&inputs)?;
        let upstream = draws.sample(Values::Signed, output.dims(), inputs.len())?.to_dtype(output.dtype())?;
        let tracked = self.operands.iter().filter(|operand| operand.has_gradient());
        let shapes = Vec::from_iter(tracked.map(|operand| operand.stored_shape().to_vec()));
        Ok(Box::new(move || {
            let (_output, backward) = isolate_backward(|| call(&inputs))?;
            sum_for_each_input(backward(&upstream)?, &shapes).context(name)
        }))
    }
}

/// Does what is left of PyTorch's work, and fails if ours has skipped any: each input must get a gradient in the shape
/// in which it is stored.
///
/// `isolate_backward` gives a term for each op that read an input, and doesn't say which input. Among those of one
/// shape, it costs the same to add the term to any.
fn sum_for_each_input(terms: Vec<Option<Tensor>>, shapes: &[Vec<usize>]) -> Result<()> {
    let mut sums: Vec<Option<Tensor>> = vec![None; shapes.len()];
    for term in terms.into_iter().flatten() {
        let fitting = sums.iter_mut().zip(shapes).filter(|(_, shape)| **shape == term.dims());
        let (sum, _) = fitting
            .min_by_key(|(sum, _)| sum.is_some())
            .with_context(|| format!("a gradient has the shape {:?}, which no input has", term.dims()))?;
        *sum = Some(match sum.take() {
            Some(earlier) => f::add(&earlier, &term)?,
            None => term,
        });
    }
    ensure!(sums.iter().all(Option::is_some), "an input has no gradient");
    Ok(())
}
