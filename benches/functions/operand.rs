//! The tensors that a function is timed on. `functions_peer.py` makes PyTorch's from the same descriptions.

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_layers::{Generator, functional as f};
use serde::Serialize;

/// Enough for the largest output, of two matrices, and for operands that begin at different places.
const DRAWS: usize = (2 << 24) + 1024;

#[derive(Clone, Copy, PartialEq, Serialize)]
pub enum Values {
    /// From −2 to 2.
    Signed,
    /// From 0.5 to 1.5.
    Positive,
    Mask,
    /// Below the last size, with repeats.
    Ids,
    /// Each row has every id once.
    Permutations,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
pub enum Layout {
    Contiguous,
    /// In the last two dimensions.
    Transposed,
    /// One row is stored, and seen in the whole shape.
    Broadcast,
}

/// Uniform numbers from 0 to 1. Drawing new ones for each cell would take longer than timing it.
pub struct Draws(Tensor);

impl Draws {
    pub fn new() -> Result<Self> {
        f::rand(DRAWS, DType::F32, &Device::Cpu, &mut Generator::new(0)).map(Self)
    }

    /// A new contiguous tensor. Those of different seeds are unrelated, element by element.
    pub fn sample(&self, values: Values, shape: &[usize], seed: usize) -> Result<Tensor> {
        let uniform = self.0.narrow(0, seed, shape.iter().product())?.reshape(shape)?;
        match values {
            Values::Signed => f::affine(&uniform, 4.0, -2.0),
            Values::Positive => f::add(&uniform, 0.5),
            Values::Mask => uniform.gt(0.5),
            Values::Ids => f::mul(&uniform, shape[shape.len() - 1] as f64)?.to_dtype(DType::U32),
            Values::Permutations => Ok(f::sort_last_dim(&uniform, true)?.1),
        }
    }
}

#[derive(Clone, Serialize)]
pub struct Operand {
    values: Values,
    shape: Vec<usize>,
    layout: Layout,
}

impl Operand {
    pub fn new(values: Values, shape: &[usize], layout: Layout) -> Self {
        Self { values, shape: shape.to_vec(), layout }
    }

    pub fn has_gradient(&self) -> bool {
        matches!(self.values, Values::Signed | Values::Positive)
    }

    /// The shape in which it is stored, and in which its gradient is due.
    pub fn stored_shape(&self) -> &[usize] {
        if self.layout == Layout::Broadcast { &self.shape[self.shape.len() - 1..] } else { &self.shape }
    }

    pub fn make(&self, draws: &Draws, seed: usize, is_tracked: bool) -> Result<Tensor> {
        let mut stored = draws.sample(self.values, self.stored_shape(), seed)?;
        if is_tracked && self.has_gradient() {
            // The output of an op, as within a network. The graph sees through views of those, back to what is stored.
            stored = f::affine(&Var::from_tensor(&stored)?.into_inner(), 1.0, 0.0)?;
        }
        match self.layout {
            Layout::Contiguous => Ok(stored),
            Layout::Transposed if self.has_gradient() => stored.t(),
            // The same rows, which matters to permutations.
            Layout::Transposed => stored.t()?.contiguous()?.t(),
            Layout::Broadcast => stored.broadcast_as(self.shape.as_slice()),
        }
    }
}
