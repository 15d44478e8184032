//! The same elements in another arrangement. Each takes the arguments of the `Tensor` method of its name.

use candle_core::shape::{Dim, ShapeWithOneHole};
use candle_core::{Result, Shape, Tensor, bail};

use super::cat::cat;
use crate::autograd::{Gradient, Op, Term, requires_grad};
use crate::backend::{cast, filled};

/// `x` in another shape, in which one size may be `()`. It is a copy if `x` is not contiguous, and otherwise
/// [usually a view](crate::functional#views).
pub fn reshape(x: &Tensor, shape: impl ShapeWithOneHole) -> Result<Tensor> {
    match shape.into_shape(x.elem_count()) {
        Ok(shape) => reshape_to(x, shape),
        Err(cause) => bail!("reshape: the new shape doesn't fit {:?}: {cause}", x.dims()),
    }
}

fn reshape_to(x: &Tensor, shape: Shape) -> Result<Tensor> {
    // candle's own element count would overflow silently.
    if shape.dims().iter().try_fold(1usize, |count, &size| count.checked_mul(size)).is_none() {
        bail!("reshape: shape {:?} is too large", shape.dims())
    }
    if !x.dtype().is_float() || (!x.track_op() && x.is_contiguous()) {
        return x.reshape(shape);
    }
    let op = Op::new("reshape", &[x]).twice_differentiable();
    let original = x.shape().clone();
    let backward = move |grad: Gradient| Ok(vec![Some(grad.rearranged(|grad| reshape(grad, &original))?.into())]);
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
    Op::new("transpose", &[x])
        .twice_differentiable()
        .record_view(x, view, move |grad| Ok(vec![Some(grad.rearranged(|grad| grad.transpose(first, second))?.into())]))
}

/// `x` with its dimensions in the order `dims`, as [`transpose`] would give it.
pub fn permute(x: &Tensor, dims: &[usize]) -> Result<Tensor> {
    if dims.iter().copied().eq(0..x.rank()) {
        return Ok(x.clone());
    }
    let view = x.permute(dims)?;
    let mut inverse = Vec::from_iter(0..dims.len());
    inverse.sort_by_key(|&place| dims[place]);
    Op::new("permute", &[x])
        .twice_differentiable()
        .record_view(x, view, move |grad| Ok(vec![Some(grad.rearranged(|grad| grad.permute(&inverse[..]))?.into())]))
}

/// `length` slices of `x` along `dim`, from `start` on. It is [usually a view](crate::functional#views).
/// Where one of this crate's ops made `x`, the gradients of all its parts go into one buffer.
pub fn narrow(x: &Tensor, dim: impl Dim, start: usize, length: usize) -> Result<Tensor> {
    let dim = dim.to_index(x.shape(), "narrow")?;
    let view = x.narrow(dim, start, length)?;
    let shape = x.shape().clone();
    Op::new("narrow", &[x])
        .twice_differentiable()
        .record_view(x, view, move |grad| Ok(vec![Some(padded_with_zeros(grad.into_tensor(), dim, start, &shape)?)]))
}

/// Zeros of `shape`, but for `values` from `start` on along `dim`. Unless it must be tracked, the backward pass adds
/// the values straight into their part of the gradient's sum.
fn padded_with_zeros(values: Tensor, dim: usize, start: usize, shape: &Shape) -> Result<Term> {
    if !requires_grad(&values) {
        return Ok(Term::Part { values: values.detach(), dim, start, shape: shape.clone() });
    }
    let zeros = |length| {
        let mut dims = shape.dims().to_vec();
        dims[dim] = length;
        filled(0.0, dims, values.dtype(), values.device())
    };
    let end = start + values.dim(dim)?;
    cat(&[&zeros(start)?, &values, &zeros(shape.dim(dim)? - end)?], dim).map(Term::made_by_op)
}
