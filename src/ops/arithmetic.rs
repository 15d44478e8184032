//! Sums and products of two tensors, with broadcasting.

use candle_core::{Result, Shape, Tensor, bail};

use crate::autograd::{Gradient, Op, Term, prefers_stock_ops};
use crate::backend::{self, sum_to_shape};
use crate::tensor::{check_same_device, check_same_dtype, compute_dtype};

/// `a + b`, for tensors of one dtype whose shapes broadcast. It keeps nothing for the backward pass.
pub fn add(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let shape = broadcast_shape("add", a, b)?;
    if prefers_stock_ops() || !a.dtype().is_float() {
        return a.broadcast_add(b);
    }
    let sum = backend::add(&stretched(a, &shape)?, b, a.dtype())?;

    let op = Op::new("add", &[a, b]);
    let wanted_a = op.wants(0).then(|| a.shape().clone());
    let wanted_b = op.wants(1).then(|| b.shape().clone());
    op.record(sum, move |grad| {
        Ok(match (&wanted_a, &wanted_b) {
            (Some(a), Some(b)) => {
                let shared = || Gradient::shared(grad.clone());
                vec![Some(unbroadcast(shared(), a)?), Some(unbroadcast(shared(), b)?)]
            }
            (Some(a), None) => vec![Some(unbroadcast(grad, a)?), None],
            (None, Some(b)) => vec![None, Some(unbroadcast(grad, b)?)],
            (None, None) => vec![None, None],
        })
    })
}

/// `a · b`, element by element, for tensors of one dtype whose shapes broadcast.
pub fn mul(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let shape = broadcast_shape("mul", a, b)?;
    if prefers_stock_ops() || !a.dtype().is_float() {
        return a.broadcast_mul(b);
    }
    let product = backend::mul(&stretched(a, &shape)?, b, a.dtype())?;

    // Each gradient reads only the other factor.
    let op = Op::new("mul", &[a, b]);
    let for_a = op.wants(0).then(|| (op.keep(b), a.shape().clone()));
    let for_b = op.wants(1).then(|| (op.keep(a), b.shape().clone()));
    op.record(product, move |grad| {
        let term = |(other, shape): &(Tensor, Shape)| -> Result<Term> {
            if shape == grad.shape() {
                return Ok(backend::mul(&grad, other, grad.dtype())?.into());
            }
            let products = backend::mul(&grad, other, compute_dtype(grad.dtype()))?.into_tensor();
            Ok(sum_to_shape(&products, shape, grad.dtype())?.into())
        };
        [&for_a, &for_b].into_iter().map(|kept| kept.as_ref().map(term).transpose()).collect()
    })
}

/// `x` itself where it can be, so that the result inherits its order.
fn stretched(x: &Tensor, shape: &Shape) -> Result<Tensor> {
    if x.shape() == shape { Ok(x.clone()) } else { x.broadcast_as(shape) }
}

fn broadcast_shape(name: &'static str, a: &Tensor, b: &Tensor) -> Result<Shape> {
    check_same_dtype(name, ("first tensor", a), ("second", b))?;
    check_same_device(name, ("first tensor", a), ("second", b))?;
    match a.shape().broadcast_shape_binary_op(b.shape(), name) {
        Ok(shape) => Ok(shape),
        Err(_) => bail!("{name}: shapes {:?} and {:?} don't broadcast", a.dims(), b.dims()),
    }
}

fn unbroadcast(grad: Gradient, shape: &Shape) -> Result<Term> {
    if grad.shape() == shape { Ok(grad.into()) } else { Ok(sum_to_shape(&grad, shape, grad.dtype())?.into()) }
}
