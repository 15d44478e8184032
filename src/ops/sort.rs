//! Sorts. They are stable, and take NaN for the largest number.

use candle_core::shape::Dim;
use candle_core::{D, Result, Tensor, bail};

use super::integers::widened;
use super::places;
use crate::backend::{Places, sorted_order};
use crate::tensor::upload;

/// `x` sorted along its last dimension, and each element's earlier position in u32.
pub fn sort_last_dim(x: &Tensor, asc: bool) -> Result<(Tensor, Tensor)> {
    const NAME: &str = "sort_last_dim";
    let dim = D::Minus1.to_index(x.shape(), NAME)?;
    first_in_order(NAME, x, dim, x.dim(dim)?, !asc)
}

/// The `k` largest elements along `dim`, the largest first, and their positions in u32.
pub fn topk(x: &Tensor, k: usize, dim: impl Dim) -> Result<(Tensor, Tensor)> {
    const NAME: &str = "topk";
    first_in_order(NAME, x, dim.to_index(x.shape(), NAME)?, k, true)
}

fn first_in_order(
    name: &'static str,
    x: &Tensor,
    dim: usize,
    k: usize,
    is_descending: bool,
) -> Result<(Tensor, Tensor)> {
    if k > x.dim(dim)? {
        bail!("{name}: k is {k}, but shape {:?} has only {} elements along dim {dim}", x.dims(), x.dim(dim)?)
    }
    let ids = match x.dtype().is_int() {
        true => upload(&sorted_order(name, &widened(name, x)?, dim, k, is_descending)?, x.device())?,
        false => sorted_order(name, x, dim, k, is_descending)?,
    };
    Ok((places::read(&Places { name, ids: ids.clone(), dim, ignored: None }, x)?, ids))
}
