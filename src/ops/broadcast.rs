//! A broadcast, and the sum that undoes it. Each is the other's backward pass, and each can change the dtype.

use candle_core::{DType, Result, Shape, Tensor};

use crate::autograd::{Gradient, Op, Term};
use crate::backend::{cast, sum_to_shape};

/// The sums of `x` over each dimension that `shape` lacks or has as 1, in `dtype`.
pub fn sum_to(x: &Tensor, shape: &Shape, dtype: DType) -> Result<Tensor> {
    let x_shape = x.shape().clone();
    let x_dtype = x.dtype();
    let op = Op::new("sum", &[x]).twice_differentiable();
    op.record(sum_to_shape(&x.detach(), shape, dtype)?, move |grad| {
        Ok(vec![Some(Term::made_by_op(broadcast_to(&grad, &x_shape, x_dtype)?))])
    })
}

/// A contiguous copy of `x`, broadcast to `shape`, in `dtype`.
fn broadcast_to(x: &Tensor, shape: &Shape, dtype: DType) -> Result<Tensor> {
    let x_shape = x.shape().clone();
    let x_dtype = x.dtype();
    let op = Op::new("broadcast", &[x]).twice_differentiable();
    op.record(cast(&x.detach().broadcast_as(shape)?, dtype)?, move |grad| {
        Ok(vec![Some(Term::made_by_op(sum_to(&grad, &x_shape, x_dtype)?))])
    })
}

/// The values of `x` in `dtype`, contiguous. It copies only if it has to.
pub fn contiguous_as(x: &Tensor, dtype: DType) -> Result<Tensor> {
    if x.dtype() == dtype && x.is_contiguous() { Ok(x.clone()) } else { broadcast_to(x, x.shape(), dtype) }
}

/// The gradient of an input of `shape`, given that of its broadcast.
pub fn unbroadcast(grad: Gradient, shape: &Shape) -> Result<Term> {
    if grad.shape() == shape { Ok(grad.into()) } else { sum_to(&grad, shape, grad.dtype()).map(Term::made_by_op) }
}
