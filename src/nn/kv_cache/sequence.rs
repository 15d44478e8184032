//! What the caches do to their tensors.

use candle_core::{Result, Tensor};

use crate::autograd::requires_grad;
use crate::ops::{cat, contiguous};

/// `new` after any `earlier` positions, in one contiguous tensor.
pub fn joined(earlier: Option<&Tensor>, new: &Tensor, dim: usize) -> Result<Tensor> {
    match earlier {
        Some(earlier) => contiguous(&cat(&[earlier, new], dim)?),
        None if requires_grad(new) => contiguous(new),
        None => contiguous(&new.detach()),
    }
}

/// `data`, and then zeros up to `length`.
pub fn padded(data: &Tensor, dim: usize, length: usize) -> Result<Tensor> {
    joined(Some(data), &zeros_like(data, dim, length - data.dim(dim)?)?, dim)
}

/// Zeros in the shape of `like`, but for this `length` along `dim`.
pub fn zeros_like(like: &Tensor, dim: usize, length: usize) -> Result<Tensor> {
    let mut shape = like.dims().to_vec();
    shape[dim] = length;
    Tensor::zeros(shape, like.dtype(), like.device())
}
