//! What the caches do to their tensors.

use candle_core::shape::Dim;
use candle_core::{Result, Tensor};

use crate::autograd::with_recording;
use crate::ops::{cat, contiguous};

/// `new` after any `earlier` positions, in a new contiguous tensor.
pub fn joined(earlier: Option<&Tensor>, new: &Tensor, dim: usize) -> Result<Tensor> {
    let earlier = earlier.cloned().map_or_else(|| zeros_like(new, dim, 0), Ok)?;
    contiguous(&cat(&[&earlier, new], dim)?)
}

/// `data`, and then zeros up to `length`. It is kept for later callers, so it is tracked whenever `data` is.
pub fn padded(data: &Tensor, dim: usize, length: usize) -> Result<Tensor> {
    with_recording(true, || joined(Some(data), &zeros_like(data, dim, length - data.dim(dim)?)?, dim))
}

/// Zeros in the shape of `like`, but for this `length` along `dim`.
pub fn zeros_like(like: &Tensor, dim: usize, length: usize) -> Result<Tensor> {
    let mut shape = like.dims().to_vec();
    shape[dim.to_index(like.shape(), "a cache's append")?] = length;
    Tensor::zeros(shape, like.dtype(), like.device())
}
