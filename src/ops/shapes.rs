//! Changes of shape that are made of views and `cat`. Each takes the arguments of the `Tensor` method of its name.

use candle_core::shape::Dim;
use candle_core::{D, Result, Shape, Tensor, bail};

use super::broadcast::broadcast_to;
use super::cat::cat;
use super::views::{expanded, narrow, reshape, transpose, with_unit_dims};
use crate::autograd::requires_grad;
use crate::tensor::{broadcast_shape, is_half};

/// `x` with its last two dimensions swapped.
pub fn t(x: &Tensor) -> Result<Tensor> {
    if x.rank() < 2 {
        bail!("t: shape {:?} holds no matrix", x.dims())
    }
    transpose(x, D::Minus2, D::Minus1)
}

/// `x` without the dimension `dim` if its size is 1, and otherwise `x` itself.
pub fn squeeze(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let dim = dim.to_index(x.shape(), "squeeze")?;
    let mut dims = x.dims().to_vec();
    if dims.remove(dim) == 1 { with_unit_dims("squeeze", x, &dims) } else { Ok(x.clone()) }
}

/// `x` with a new dimension of size 1 at `dim`.
pub fn unsqueeze(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let mut dims = x.dims().to_vec();
    dims.insert(dim.to_index_plus_one(x.shape(), "unsqueeze")?, 1);
    with_unit_dims("unsqueeze", x, &dims)
}

/// `x` broadcast to `shape`, as a view. A tracked half type is copied.
pub fn expand(x: &Tensor, shape: impl Into<Shape>) -> Result<Tensor> {
    let shape = shape.into();
    if broadcast_shape("expand", &[x.dims(), shape.dims()])? != shape {
        bail!("expand: shape {:?} doesn't broadcast to {:?}", x.dims(), shape.dims())
    }
    if x.shape() == &shape {
        return Ok(x.clone());
    }
    // If one of candle's ops read the view, candle would sum its gradient in the half type.
    if is_half(x.dtype()) && requires_grad(x) { broadcast_to(x, &shape, x.dtype()) } else { expanded(x, &shape) }
}

/// `x` as a vector.
pub fn flatten_all(x: &Tensor) -> Result<Tensor> {
    reshape(x, x.elem_count())
}

/// `x` with `dim` and all later dimensions as one.
pub fn flatten_from(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let (before, merged) = x.dims().split_at(dim.to_index(x.shape(), "flatten_from")?);
    reshape(x, [before, &[merged.iter().product()]].concat())
}

/// `x` with `dim` and all earlier dimensions as one.
pub fn flatten_to(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let (merged, after) = x.dims().split_at(dim.to_index(x.shape(), "flatten_to")? + 1);
    reshape(x, [&[merged.iter().product()], after].concat())
}

/// The `tensors`, which have one shape, along a new dimension at `dim`.
pub fn stack(tensors: &[impl AsRef<Tensor>], dim: impl Dim) -> Result<Tensor> {
    let parts = Vec::from_iter(tensors.iter().map(AsRef::as_ref));
    let Some(first) = parts.first() else { bail!("stack: there must be at least one tensor") };
    stack_along(&parts, dim.to_index_plus_one(first.shape(), "stack")?)
}

fn stack_along(parts: &[&Tensor], dim: usize) -> Result<Tensor> {
    let first = parts[0];
    if let Some(other) = parts.iter().find(|part| part.shape() != first.shape() || part.dtype() != first.dtype()) {
        bail!("stack: the tensors must have one shape and dtype, but two are {first:?} and {other:?}")
    }
    let mut dims = first.dims().to_vec();
    dims.insert(dim, parts.len());
    if dim < first.rank() {
        // This spares each part a view, which for a variable would be a copy.
        return reshape(&cat(parts, dim)?, dims);
    }
    cat(&parts.iter().map(|part| unsqueeze(part, dim)).collect::<Result<Vec<_>>>()?, dim)
}

/// `x` cut along `dim` into parts of these `sizes`, which add up to its own.
pub fn split(x: &Tensor, sizes: &[usize], dim: impl Dim) -> Result<Vec<Tensor>> {
    let dim = dim.to_index(x.shape(), "split")?;
    if sizes.iter().try_fold(0usize, |total, &size| total.checked_add(size)) != Some(x.dims()[dim]) {
        bail!("split: the sizes {sizes:?} don't add up to that of dim {dim} of shape {:?}", x.dims())
    }
    let mut end = 0;
    let part = |&size: &usize| {
        end += size;
        narrow(x, dim, end - size, size)
    };
    sizes.iter().map(part).collect()
}

/// `x` cut along `dim` into at most `chunks` parts. As in PyTorch, all but the last have one size.
pub fn chunk(x: &Tensor, chunks: usize, dim: impl Dim) -> Result<Vec<Tensor>> {
    const MOST_CHUNKS: usize = 1 << 22;
    let dim = dim.to_index(x.shape(), "chunk")?;
    let length = x.dims()[dim];
    if chunks == 0 || (chunks > MOST_CHUNKS && !(1..=MOST_CHUNKS).contains(&length)) {
        bail!("chunk: there must be from 1 to {MOST_CHUNKS} chunks, not {chunks}")
    }
    let sizes = match length.div_ceil(chunks) {
        0 => vec![0; chunks],
        size => (0..length).step_by(size).map(|start| size.min(length - start)).collect(),
    };
    split(x, &sizes, dim)
}
