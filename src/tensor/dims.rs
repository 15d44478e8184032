//! Dimensions and strides.

use candle_core::{Result, Tensor, bail};
use smallvec::{SmallVec, smallvec};

/// A size or a stride for each dimension. Allocating these would take most of a small launch's time.
pub type PerDim = SmallVec<[usize; 4]>;

/// Counts a negative `dim` from the end. As in PyTorch, a scalar has the dimensions 0 and -1.
pub fn resolve_dim(name: &str, x: &Tensor, dim: isize) -> Result<usize> {
    let rank = x.rank().max(1) as isize;
    if !(-rank..rank).contains(&dim) {
        bail!("{name}: dim {dim} is out of range for shape {:?}", x.dims())
    }
    Ok(dim.rem_euclid(rank) as usize)
}

/// Refuses a shape whose size or strides overflow. Even an empty tensor has strides.
pub fn check_size(shape: &[usize]) -> Result<()> {
    if shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1))).is_none() {
        bail!("a tensor of shape {shape:?} is too large to allocate")
    }
    Ok(())
}

pub fn contiguous_strides(shape: &[usize]) -> PerDim {
    let mut strides: PerDim = smallvec![1; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis];
    }
    strides
}

pub fn saturating_product(sizes: impl IntoIterator<Item = usize>) -> usize {
    sizes.into_iter().fold(1, usize::saturating_mul)
}
