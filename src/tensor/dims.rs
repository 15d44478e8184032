//! Dimensions and strides.

use candle_core::{Result, Tensor, bail};

/// Counts a negative `dim` from the end. As in PyTorch, a scalar has the dimensions 0 and -1.
pub fn resolve_dim(name: &str, x: &Tensor, dim: isize) -> Result<usize> {
    let rank = x.rank().max(1) as isize;
    if !(-rank..rank).contains(&dim) {
        bail!("{name}: dim {dim} is out of range for shape {:?}", x.dims())
    }
    Ok(dim.rem_euclid(rank) as usize)
}

pub fn contiguous_strides(shape: &[usize]) -> Vec<usize> {
    let mut strides = vec![1; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis];
    }
    strides
}
