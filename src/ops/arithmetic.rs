//! Sums and products of two tensors, with broadcasting.

use candle_core::{DType, Result, Shape, Tensor, bail};

use super::broadcast::{sum_to, unbroadcast};
use crate::autograd::{Gradient, Op, Term};
use crate::backend;
use crate::tensor::{check_same_device, check_same_dtype, compute_dtype};

/// `a + b`, for tensors of one dtype whose shapes broadcast. It saves nothing for the backward pass.
pub fn add(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let shape = broadcast_shape("add", a, b)?;
    if !a.dtype().is_float() {
        return a.broadcast_add(b);
    }
    let sum = backend::add(&broadcast_if_needed(a, &shape)?, b, a.dtype())?;

    let op = Op::new("add", &[a, b])?;
    let a_shape = op.needs_grad(0).then(|| a.shape().clone());
    let b_shape = op.needs_grad(1).then(|| b.shape().clone());
    op.record(sum, move |grad| {
        Ok(match (&a_shape, &b_shape) {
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
    if !a.dtype().is_float() {
        return a.broadcast_mul(b);
    }
    mul_as(a, b, &shape, a.dtype())
}

/// `a · b` in `dtype`, for floats of any dtypes that broadcast to `shape`.
pub fn mul_as(a: &Tensor, b: &Tensor, shape: &Shape, dtype: DType) -> Result<Tensor> {
    // Each factor is saved only if the other one needs a gradient.
    let mut op = Op::new("mul", &[a, b])?;
    let for_a = op.needs_grad(0).then(|| (op.save(b), a.shape().clone(), a.dtype()));
    let for_b = op.needs_grad(1).then(|| (op.save(a), b.shape().clone(), b.dtype()));
    let product = backend::mul(&broadcast_if_needed(a, shape)?, b, dtype)?;
    op.record_with_context(product, move |context, grad| {
        let term = |(other, shape, dtype): &(Tensor, Shape, DType)| -> Result<Term> {
            if shape == grad.shape() {
                return Ok(Term::made_by_op(mul_as(&grad, other, shape, *dtype)?));
            }
            let products = mul_as(&grad, other, grad.shape(), compute_dtype(*dtype))?;
            Ok(Term::made_by_op(sum_to(&products, shape, *dtype)?))
        };
        let wanted = [&for_a, &for_b].into_iter().zip(0..);
        wanted.map(|(saved, index)| saved.as_ref().filter(|_| context.wants(index)).map(term).transpose()).collect()
    })
}

/// `a − b`.
pub fn sub(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    add(a, &scale(b, -1.0, b.dtype())?)
}

/// `x · factor` in `dtype`.
pub fn scale(x: &Tensor, factor: f64, dtype: DType) -> Result<Tensor> {
    let x_dtype = x.dtype();
    let op = Op::new("mul", &[x])?;
    op.record(backend::scaled(x, factor, dtype)?, move |grad| {
        Ok(vec![Some(Term::made_by_op(scale(&grad, factor, x_dtype)?))])
    })
}

fn broadcast_if_needed(x: &Tensor, shape: &Shape) -> Result<Tensor> {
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
