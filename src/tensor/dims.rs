//! Dimensions and strides.

use candle_core::{Error, Result, Shape, Tensor, bail};
use smallvec::SmallVec;

/// A size or a stride for each dimension. Allocating these would take most of a small launch's time.
pub type PerDim = SmallVec<[usize; 4]>;

/// `PerDim::from_slice`, without its call of `memcpy` for so few.
#[inline]
pub fn per_dim(values: &[usize]) -> PerDim {
    match *values {
        [a] => PerDim::from_buf_and_len([a, 0, 0, 0], 1),
        [a, b] => PerDim::from_buf_and_len([a, b, 0, 0], 2),
        _ => PerDim::from_slice(values),
    }
}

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

#[inline]
pub fn contiguous_strides(shape: &[usize]) -> PerDim {
    let mut strides = per_dim(shape);
    let mut stride = 1;
    for size in strides.iter_mut().rev() {
        let outer = usize::wrapping_mul(stride, *size);
        *size = stride;
        stride = outer;
    }
    strides
}

pub fn saturating_product(sizes: impl IntoIterator<Item = usize>) -> usize {
    sizes.into_iter().fold(1, usize::saturating_mul)
}

/// `dims` with another size along `dim`.
pub fn with_size(dims: &[usize], dim: usize, size: usize) -> Vec<usize> {
    let mut dims = dims.to_vec();
    dims[dim] = size;
    dims
}

/// The shape to which all of `shapes` broadcast.
pub fn broadcast_shape(name: &str, shapes: &[&[usize]]) -> Result<Shape> {
    let rank = shapes.iter().map(|dims| dims.len()).max().unwrap_or(0);
    let mut common = vec![1; rank];
    for dims in shapes {
        for (common, &size) in common.iter_mut().rev().zip(dims.iter().rev()) {
            if *common == 1 {
                *common = size;
            } else if size != 1 && size != *common {
                let listed =
                    Vec::from_iter(shapes.iter().filter(|dims| !dims.is_empty()).map(|dims| format!("{dims:?}")));
                bail!("{name}: shapes {} don't broadcast", listed.join(" and "))
            }
        }
    }
    check_size(&common).map_err(|cause| Error::msg(format!("{name}: {cause}")))?;
    Ok(common.into())
}
