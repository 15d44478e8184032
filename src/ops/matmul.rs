//! The product of two matrices, for the backward passes of other ops.

use candle_core::{Result, Shape, Tensor};

use super::views::reshape;
use crate::autograd::{Op, Term, requires_grad};
use crate::backend;

/// `left · right`, for matrices of one dtype.
pub fn matmul(left: &Tensor, right: &Tensor) -> Result<Tensor> {
    if !requires_grad(left) && !requires_grad(right) {
        // Recording the result would cost a copy on a GPU.
        return backend::product(&left.detach(), &right.detach());
    }
    let op = Op::new("matmul", &[left, right]).twice_differentiable();
    let needs_grad = [op.needs_grad(0), op.needs_grad(1)];
    let values = backend::matmul(&left.detach(), &right.detach(), None)?;
    let left = op.save(left);
    let right = op.save(right);
    op.record(values, move |grad| {
        let by_left = needs_grad[0].then(|| product_term(&grad, &right.t()?, left.shape()));
        let by_right = needs_grad[1].then(|| product_term(&left.t()?, &grad, right.shape()));
        Ok(vec![by_left.transpose()?, by_right.transpose()?])
    })
}

/// `left · right` in `shape`, as a term of a gradient. Unless it must be tracked, the backward pass computes it
/// straight into the gradient's sum.
pub fn product_term(left: &Tensor, right: &Tensor, shape: &Shape) -> Result<Term> {
    if requires_grad(left) || requires_grad(right) {
        return reshape(&matmul(left, right)?, shape).map(Term::made_by_op);
    }
    Ok(Term::Product { left: left.detach(), right: right.detach(), shape: shape.clone() })
}
