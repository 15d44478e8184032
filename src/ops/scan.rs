//! Running sums.

use candle_core::shape::Dim;
use candle_core::{DType, Result, Tensor};

use super::integers::of_integers;
use crate::autograd::{Op, Term};
use crate::backend::running_sums;

const NAME: &str = "cumsum";

/// The running sums along `dim`. Integers give i64.
pub fn cumsum(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    scan(x, dim.to_index(x.shape(), NAME)?, false)
}

/// Each direction is the other's backward pass.
fn scan(x: &Tensor, dim: usize, is_reversed: bool) -> Result<Tensor> {
    if x.dtype().is_int() {
        return of_integers(NAME, x, DType::I64, &|x| scan(x, dim, is_reversed));
    }
    Op::new(NAME, &[x])?.record(running_sums(NAME, x, dim, is_reversed)?, move |grad| {
        Ok(vec![Some(Term::made_by_op(scan(&grad, dim, !is_reversed)?))])
    })
}
