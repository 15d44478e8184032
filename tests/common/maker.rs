//! The tensors of a case that is held against PyTorch. `tests/pytorch/maker.py` makes the same.

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor, Var};
use candle_layers::{Layer, MemberMut, autograd, functional};

use super::line::Line;
use super::vision::pattern;
use super::{Layout, place, values};

/// Makes a case's tensors, each from the next seed, and remembers those that get a gradient.
pub struct Maker<'a> {
    pub device: &'a Device,
    pub dtype: DType,
    pub layout: Layout,
    seed: u64,
    tracked: Vec<Tensor>,
    /// With one, what would be variables move along it.
    line: Option<&'a mut Line>,
}

impl<'a> Maker<'a> {
    pub fn new(device: &'a Device, dtype: DType, layout: Layout, seed: u64) -> Self {
        Self { device, dtype, layout, seed: 100 * seed, tracked: Vec::new(), line: None }
    }

    /// One for finite differences, in f64 on the CPU.
    pub fn along(line: &'a mut Line) -> Self {
        Self::new(&Device::Cpu, DType::F64, Layout::Contiguous, 0).moving_along(line)
    }

    pub fn moving_along(self, line: &'a mut Line) -> Self {
        Self { line: Some(line), ..self }
    }

    /// The outputs, and then the gradient of each tensor that was made to get one.
    pub fn with_gradients(mut self, outputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let mut terms = Vec::new();
        for output in outputs.iter().filter(|output| output.track_op()) {
            let upstream = self.constant(output.dims())?;
            terms.push(functional::reshape(&functional::mul(output, &upstream.to_dtype(output.dtype())?)?, ((),))?);
        }
        if terms.is_empty() {
            return Ok(outputs);
        }
        let gradients = autograd::backward(&functional::cat(&terms, 0)?)?;
        let gradient = |tensor| gradients.get(tensor).cloned().context("a tensor got no gradient");
        outputs.into_iter().map(Ok).chain(self.tracked.iter().map(gradient)).collect()
    }

    pub fn constant(&mut self, shape: &[usize]) -> Result<Tensor> {
        Ok(self.layout.store(&place(&self.next(shape), self.device, self.dtype))?)
    }

    /// A tracked tensor with these values.
    pub fn track(&mut self, values: &Tensor) -> candle_core::Result<Tensor> {
        let values = place(values, self.device, self.dtype);
        if let Some(line) = &mut self.line {
            return line.moved(&values);
        }
        let variable = Var::from_tensor(&values)?.into_inner();
        self.tracked.push(variable.clone());
        Ok(variable)
    }

    pub fn next(&mut self, shape: &[usize]) -> Tensor {
        self.seed += 1;
        pattern(shape, self.seed)
    }

    pub fn variable(&mut self, shape: &[usize], scale: f64) -> candle_core::Result<Tensor> {
        let values = (self.next(shape) * scale)?;
        self.track(&values)
    }

    pub fn input(&mut self, shape: &[usize]) -> Result<Tensor> {
        Ok(self.layout.store(&self.variable(shape, 1.0)?)?)
    }

    /// Integers from 0 to `count − 1`.
    pub fn indices(&mut self, shape: &[usize], count: usize) -> Result<Tensor> {
        let indices = values(&self.next(shape)).into_iter().map(|value| (value * 16.0 + 30.0) as i64 % count as i64);
        Ok(Tensor::from_iter(indices, self.device)?.reshape(shape)?)
    }

    /// The layer, with patterns for its parameters.
    pub fn adopt<L: Layer>(&mut self, mut layer: L) -> Result<L> {
        layer.apply(&mut |_, layer| {
            layer.visit_mut(&mut |_, member| {
                if let MemberMut::Parameter(parameter) = member {
                    *parameter = self.variable(parameter.dims(), if parameter.rank() == 2 { 0.25 } else { 0.5 })?;
                }
                Ok(())
            })
        })?;
        Ok(layer)
    }
}
