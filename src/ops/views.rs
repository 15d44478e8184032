//! The same elements in another arrangement. Each takes the arguments of the `Tensor` method of its name.

use candle_core::shape::{Dim, ShapeWithOneHole};
use candle_core::{Result, Tensor, bail};

use crate::autograd::{Gradient, Op, Term, prefers_stock_ops};
use crate::backend::{cast, reshaped};

/// `x` in another shape, in which one size may be `()`. It is a copy if `x` is not contiguous, and otherwise
/// [usually a view](crate::functional#views).
pub fn reshape(x: &Tensor, shape: impl ShapeWithOneHole) -> Result<Tensor> {
    let shape = match shape.into_shape(x.elem_count()) {
        Ok(shape) => shape,
        Err(cause) => bail!("reshape: the new shape doesn't fit {:?}: {cause}", x.dims()),
    };
    // candle's own product wraps round.
    if shape.dims().iter().try_fold(1usize, |count, &size| count.checked_mul(size)).is_none() {
        bail!("reshape: shape {:?} is too large", shape.dims())
    }
    if prefers_stock_ops() || !x.dtype().is_float() {
        return x.reshape(shape);
    }
    let op = Op::new("reshape", &[x]);
    let original = x.shape().clone();
    let backward = move |grad: Gradient| Ok(vec![Some(grad.rearranged(|grad| reshaped(grad, &original))?.into())]);
    if x.is_contiguous() {
        op.record_view(x, x.reshape(shape)?, backward)
    } else {
        op.record(cast(x, x.dtype())?.with_shape(shape), backward)
    }
}

/// `x` with two dimensions swapped. It is [usually a view](crate::functional#views).
pub fn transpose(x: &Tensor, first: impl Dim, second: impl Dim) -> Result<Tensor> {
    let first = first.to_index(x.shape(), "transpose")?;
    let second = second.to_index(x.shape(), "transpose")?;
    let view = x.transpose(first, second)?;
    if prefers_stock_ops() {
        return Ok(view);
    }
    Op::new("transpose", &[x])
        .record_view(x, view, move |grad| Ok(vec![Some(grad.rearranged(|grad| grad.transpose(first, second))?.into())]))
}

/// `x` with its dimensions in the order `dims`, as [`transpose`] would give it.
pub fn permute(x: &Tensor, dims: &[usize]) -> Result<Tensor> {
    if dims.iter().copied().eq(0..x.rank()) {
        return Ok(x.clone());
    }
    let view = x.permute(dims)?;
    if prefers_stock_ops() {
        return Ok(view);
    }
    let mut inverse = Vec::from_iter(0..dims.len());
    inverse.sort_by_key(|&place| dims[place]);
    Op::new("permute", &[x])
        .record_view(x, view, move |grad| Ok(vec![Some(grad.rearranged(|grad| grad.permute(&inverse[..]))?.into())]))
}

/// `length` slices of `x` along `dim`, from `start` on. It is [usually a view](crate::functional#views).
/// Where one of this crate's ops made `x`, the gradients of all its parts go into one buffer.
pub fn narrow(x: &Tensor, dim: impl Dim, start: usize, length: usize) -> Result<Tensor> {
    let dim = dim.to_index(x.shape(), "narrow")?;
    let view = x.narrow(dim, start, length)?;
    if prefers_stock_ops() {
        return Ok(view);
    }
    let shape = x.shape().clone();
    Op::new("narrow", &[x]).record_view(x, view, move |grad| {
        Ok(vec![Some(Term::Part { values: grad.into_tensor(), dim, start, shape: shape.clone() })])
    })
}
