//! What every loss's options can do.

use candle_core::{Result, Tensor};

pub trait Criterion {
    /// Checks the options and the tensors, and gives the loss.
    fn loss(&self, input: &Tensor, target: &Tensor) -> Result<Tensor>;
}
