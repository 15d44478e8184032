//! The product of two matrices, for the backward passes of other ops.

use candle_core::{D, Result, Shape, Tensor};

use super::views::{reshape, transpose};
use crate::autograd::{Op, Term, requires_grad};
use crate::backend::{self, cast, dense, stacked_product};

/// `left · right`, for matrices of one dtype, or for two stacks of them in f32 or f64.
pub fn matmul(left: &Tensor, right: &Tensor) -> Result<Tensor> {
    let mut op = Op::new("matmul", &[left, right])?;
    let is_stack = left.rank() == 3;
    if !op.needs_any_grad() && !is_stack {
        // Recording the result would cost a copy on a GPU.
        return backend::product(&left.detach(), &right.detach());
    }
    let for_left = op.needs_grad(0).then(|| op.save(right));
    let for_right = op.needs_grad(1).then(|| op.save(left));
    let values = if is_stack {
        let dtype = left.dtype();
        cast(&stacked_product(&dense(&left.detach(), dtype)?, &dense(&right.detach(), dtype)?)?, dtype)?
    } else {
        backend::matmul(&left.detach(), &right.detach(), None)?
    };

    let [left_shape, right_shape] = [left, right].map(|factor| factor.shape().clone());
    op.record_with_context(values, move |context, grad| {
        let for_left = for_left.as_ref().filter(|_| context.wants(0));
        let for_right = for_right.as_ref().filter(|_| context.wants(1));
        let by_left = for_left.map(|right| product_term(&grad, &transposed(right)?, &left_shape));
        let by_right = for_right.map(|left| product_term(&transposed(left)?, &grad, &right_shape));
        Ok(vec![by_left.transpose()?, by_right.transpose()?])
    })
}

pub fn transposed(matrices: &Tensor) -> Result<Tensor> {
    transpose(matrices, D::Minus2, D::Minus1)
}

/// `left · right` in `shape`, as a term of a gradient. Unless it must be tracked, the backward pass computes a product
/// of matrices straight into the gradient's sum.
pub fn product_term(left: &Tensor, right: &Tensor, shape: &Shape) -> Result<Term> {
    if requires_grad(left) || requires_grad(right) || left.rank() == 3 {
        return reshape(&matmul(left, right)?, shape).map(Term::made_by_op);
    }
    Ok(Term::Product { left: left.detach(), right: right.detach(), shape: shape.clone() })
}
