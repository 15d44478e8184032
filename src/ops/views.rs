//! The same elements in another arrangement. Each takes the arguments of the `Tensor` method of its name.

use std::sync::Arc;

use candle_core::shape::{Dim, Dims, ShapeWithOneHole};
use candle_core::{Layout, Result, Shape, Tensor, bail};

use crate::autograd::{Op, View, admit_view, requires_grad};
use crate::backend::{cast, copy_integers};
use crate::tensor::{Fresh, Order, has_usual_strides, is_misread_by_matmul};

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
    let Some(count) = shape.dims().iter().try_fold(1usize, |count, &size| count.checked_mul(size)) else {
        bail!("reshape: shape {:?} is too large", shape.dims())
    };
    if count != x.elem_count() {
        bail!("reshape: shape {:?} doesn't fit {:?}", shape.dims(), x.dims())
    }
    if *x.shape() == shape && has_usual_strides(x) {
        return Ok(if requires_grad(x) { x.clone() } else { x.detach() });
    }
    if x.dtype().is_int() && !x.is_contiguous() {
        return copy_integers(x)?.reshape(shape);
    }
    if x.is_contiguous() {
        return view("reshape", x, &|x| x.reshape(&shape), &|_| Ok(Layout::contiguous(&shape)));
    }
    record_copy("reshape", x, cast(x, x.dtype())?.with_shape(&shape), Layout::contiguous(shape))
}

/// `x` itself if it is contiguous, and otherwise a copy that is.
pub fn contiguous(x: &Tensor) -> Result<Tensor> {
    if x.is_contiguous() { Ok(x.clone()) } else { reshape_to(x, x.shape().clone()) }
}

/// `x` with two dimensions swapped. It is [usually a view](crate::functional#views).
pub fn transpose(x: &Tensor, first: impl Dim, second: impl Dim) -> Result<Tensor> {
    let first = first.to_index(x.shape(), "transpose")?;
    let second = second.to_index(x.shape(), "transpose")?;
    view("transpose", x, &|x| x.transpose(first, second), &|layout| layout.transpose(first, second))
}

/// `x` with its dimensions in the order `dims`. It is [usually a view](crate::functional#views).
pub fn permute(x: &Tensor, dims: impl Dims) -> Result<Tensor> {
    permuted(x, &dims.to_indexes(x.shape(), "permute")?)
}

fn permuted(x: &Tensor, dims: &[usize]) -> Result<Tensor> {
    if dims.len() != x.rank() {
        bail!("permute: {dims:?} is not an order of the dimensions of shape {:?}", x.dims())
    }
    if dims.iter().copied().eq(0..x.rank()) {
        return Ok(x.clone());
    }
    view("permute", x, &|x| x.permute(dims), &|layout| layout.permute(dims))
}

/// `length` slices of `x` along `dim`, from `start` on. It is [usually a view](crate::functional#views).
/// The gradients of all the parts of `x` go into one buffer.
pub fn narrow(x: &Tensor, dim: impl Dim, start: usize, length: usize) -> Result<Tensor> {
    let dim = dim.to_index(x.shape(), "narrow")?;
    view("narrow", x, &|x| x.narrow(dim, start, length), &|layout| layout.narrow(dim, start, length))
}

/// `x` in `shape`, which differs from its own only by dimensions of size 1. It needs no copy of a strided `x`.
pub fn with_unit_dims(name: &'static str, x: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let of_tensor = |x: &Tensor| {
        let units = |dims: &[usize]| Vec::from_iter((0..dims.len()).filter(|&dim| dims[dim] == 1));
        if x.is_contiguous() {
            return x.reshape(shape);
        }
        let squeezed = units(x.dims()).into_iter().rev().try_fold(x.clone(), |x, dim| x.squeeze(dim))?;
        units(shape).into_iter().try_fold(squeezed, |x, dim| x.unsqueeze(dim))
    };
    view(name, x, &of_tensor, &|_| Ok(Layout::contiguous(shape)))
}

/// `x` broadcast to `shape`, which must fit. At most `x` itself is copied, and never its repeats.
pub fn expanded(x: &Tensor, shape: &Shape) -> Result<Tensor> {
    if !requires_grad(x) {
        return x.detach().broadcast_as(shape);
    }
    let view = x.broadcast_as(shape)?;
    if admit_view(x, &view) { Ok(view) } else { Op::new("expand", &[x])?.record_copy(x)?.broadcast_as(shape) }
}

/// The view that `of_tensor` makes, or a copy of it where candle would misread it or our ops wouldn't recognise it.
/// `of_layout` makes the same view of a layout.
fn view(
    name: &'static str,
    x: &Tensor,
    of_tensor: &dyn Fn(&Tensor) -> Result<Tensor>,
    of_layout: &dyn Fn(&Layout) -> Result<Layout>,
) -> Result<Tensor> {
    let is_tracked = requires_grad(x);
    let mut view = if is_tracked { of_tensor(x)? } else { of_tensor(&x.detach())? };
    if view.is_contiguous() && !has_usual_strides(&view) {
        view = view.reshape(view.shape())?;
    }
    let is_misread = x.dtype().is_float() && is_misread_by_matmul(&view);
    if !is_misread && (!is_tracked || view.id() == x.id() || admit_view(x, &view)) {
        return Ok(view);
    }
    record_copy(name, x, cast(&view, x.dtype())?, of_layout(&Layout::contiguous(x.shape()))?)
}

/// `values` are the elements that would lie at `layout` if `x` were contiguous.
fn record_copy(name: &'static str, x: &Tensor, values: Fresh, layout: Layout) -> Result<Tensor> {
    let view = Arc::new(View::new(layout, x.shape().clone(), Order::RowMajor).expect("no element repeats"));
    Op::new(name, &[x])?.record_view(values, view)
}
