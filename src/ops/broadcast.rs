//! A broadcast, and the sum that undoes it. Each is the other's backward pass, and each can change the dtype.

use candle_core::{DType, Result, Shape, Tensor};

use crate::autograd::{Gradient, Op, Term, is_recording};
use crate::backend::{Combine, Mapped, cast};
use crate::tensor::Fresh;

/// The sums of `x` over each dimension that `shape` lacks or has as 1, in `dtype`.
pub fn sum_to(x: &Tensor, shape: &Shape, dtype: DType) -> Result<Tensor> {
    quotient_of_sum(x, shape, 1.0, dtype)
}

/// Those sums over `divisor`, rounded once.
pub fn quotient_of_sum(x: &Tensor, shape: &Shape, divisor: f64, dtype: DType) -> Result<Tensor> {
    let x_shape = x.shape().clone();
    let x_dtype = x.dtype();
    let op = Op::new("sum", &[x])?;
    op.record(Mapped::identity("sum", &x).reduce_to(shape, Combine::Sum, divisor, dtype)?, move |grad| {
        let is_unchanged = divisor == 1.0 && dtype == x_dtype;
        let share = if is_unchanged { grad.clone() } else { quotient_of_sum(&grad, grad.shape(), divisor, x_dtype)? };
        if is_recording() {
            return Ok(vec![Some(Term::made_by_op(broadcast_to(&share, &x_shape, x_dtype)?))]);
        }
        Ok(vec![Some(Gradient::shared(share.detach().broadcast_as(&x_shape)?).into())])
    })
}

/// A contiguous copy of `x`, broadcast to `shape`, in `dtype`.
pub fn broadcast_to(x: &Tensor, shape: &Shape, dtype: DType) -> Result<Tensor> {
    record_copy("broadcast", x, cast(&x.detach().broadcast_as(shape)?, dtype)?)
}

/// `values` are those of `x`, broadcast and in any dtype.
pub fn record_copy(name: &'static str, x: &Tensor, values: Fresh) -> Result<Tensor> {
    let x_shape = x.shape().clone();
    let x_dtype = x.dtype();
    Op::new(name, &[x])?.record(values, move |grad| Ok(vec![Some(Term::made_by_op(sum_to(&grad, &x_shape, x_dtype)?))]))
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
