//! Ops whose every output pixel comes from a window of input pixels. The input is `(batch, channels, sizes...)`.

use candle_core::{Result, Tensor};

use crate::autograd::{Gradient, Op};
use crate::backend::{Axis, Rows, Window};

/// A weighted sum over each window: an average, an interpolation, or a copy.
pub fn blend(name: &'static str, x: &Tensor, axes: Vec<Axis>) -> Result<Tensor> {
    blend_toward(Rows::Outputs, name, x, axes)
}

/// The op is linear, so its backward pass is the same weighted sum, transposed.
fn blend_toward(rows: Rows, name: &'static str, x: &Tensor, axes: Vec<Axis>) -> Result<Tensor> {
    let sums = Window { name, axes: &axes, rows }.blend(x)?;
    let back = if rows == Rows::Outputs { Rows::Inputs } else { Rows::Outputs };
    Op::new(name, &[x]).twice_differentiable().record(sums, move |grad| {
        Ok(vec![Some(Gradient::made_by_op(blend_toward(back, name, &grad, axes.clone())?).into())])
    })
}

/// The largest of each window. It saves the position of each maximum, and not the input.
pub fn window_max(name: &'static str, x: &Tensor, axes: Vec<Axis>) -> Result<Tensor> {
    let op = Op::new(name, &[x]);
    let window = Window { name, axes: &axes, rows: Rows::Outputs };
    if !op.needs_grad(0) {
        return Ok(window.max(x)?.into_tensor());
    }
    let [largest, choices] = window.max_with_indices(x)?;
    let choices = choices.into_tensor();
    op.record(largest, move |grad| {
        Ok(vec![Some(Window { name, axes: &axes, rows: Rows::Inputs }.max_backward(&grad, &choices)?.into())])
    })
}
