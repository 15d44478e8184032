//! The tensor functions.

mod chain;
mod edges;
mod exact;
mod integers;
mod large;
mod own_ops;
mod pytorch;
mod random;
mod refusals;

use anyhow::{Context, Result};
use candle_core::{Tensor, Var};
use candle_layers::autograd;
use candle_layers::functional as f;

use crate::common::values;

/// The values of `function` at `x`, and the gradient of their sum, weighted by `upstream`.
fn value_and_gradient(
    function: impl Fn(&Tensor) -> candle_core::Result<Tensor>,
    x: &Tensor,
    upstream: impl f::Operand,
) -> Result<[Vec<f64>; 2]> {
    let x = Var::from_tensor(x)?;
    let y = function(&x)?;
    let gradients = autograd::backward(&f::mul(&y, upstream)?)?;
    Ok([values(&y), values(gradients.get(&x).context("the input got no gradient")?)])
}
