//! The rows of `docs/candle.md`: each fault is still there, and each remedy works.

mod dropped;
mod gradients;
mod sums;
mod values;

use candle_core::{Result, Tensor, Var};

use crate::common::values;

type Function = fn(&Tensor) -> Result<Tensor>;

/// The values of `function` at `x`, and the gradient of their sum.
fn value_and_gradient(function: Function, x: &Tensor) -> Result<[Vec<f64>; 2]> {
    let x = Var::from_tensor(x)?;
    let y = function(&x)?;
    Ok([values(&y), values(y.backward()?.get(&x).expect("the input should get a gradient"))])
}
