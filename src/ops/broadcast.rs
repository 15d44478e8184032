//! A broadcast, and the sum that undoes it. Each is the other's backward pass, and each can change the dtype.

use candle_core::{DType, Result, Shape, Tensor};

use crate::autograd::{Gradient, Op, Term};
use crate::backend::{cast, sum_to_shape};

/// The sums of `x` over each dimension that `shape` lacks or has as 1, in `dtype`.
pub fn sum_to(x: &Tensor, shape: &Shape, dtype: DType) -> Result<Tensor> {
    let x_shape = x.shape().clone();
    let x_dtype = x.dtype();
    let op = Op::new("sum", &[x])?;
    op.record(sum_to_shape(&x.detach(), shape, dtype)?, move |grad| {
        Ok(vec![Some(Term::made_by_op(broadcast_to(&grad, &x_shape, x_dtype)?))])
    })
}

/// A contiguous copy of `x`, broadcast to `shape`, in `dtype`.
pub fn broadcast_to(x: &Tensor, shape: &Shape, dtype: DType) -> Result<Tensor> {
    let x_shape = x.shape().clone();
    let x_dtype = x.dtype();
    let op = Op::new("broadcast", &[x])?;
    op.record(cast(&x.detach().broadcast_as(shape)?, dtype)?, move |grad| {
        Ok(vec![Some(Term::made_by_op(sum_to(&grad, &x_shape, x_dtype)?))])
    })
}

/// The values of `x` in `dtype`: `x` itself if it has that already.
pub fn to_dtype(x: &Tensor, dtype: DType) -> Result<Tensor> {
    if x.dtype() == dtype { Ok(x.clone()) } else { broadcast_to(x, x.shape(), dtype) }
}

/// The sums of `x` along `dim`, which stays with a size of 1. A scalar is its own sum.
pub fn sum_along(x: &Tensor, dim: usize) -> Result<Tensor> {
    let dims = x.dims().iter().enumerate().map(|(other, &size)| if other == dim { 1 } else { size });
    sum_to(x, &Vec::from_iter(dims).into(), x.dtype())
}

/// The gradient of an input of `shape`, given that of its broadcast.
pub fn unbroadcast(grad: Gradient, shape: &Shape) -> Result<Term> {
    if grad.shape() == shape { Ok(grad.into()) } else { sum_to(&grad, shape, grad.dtype()).map(Term::made_by_op) }
}
