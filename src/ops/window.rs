//! Ops whose every output pixel comes from a window of input pixels. The input is `(batch, channels, sizes...)`.

use candle_core::{Result, Tensor};

use super::linear_map::{LinearMap, backward_of};
use crate::autograd::{Gradient, Op};
use crate::backend::{Axis, Rows, Window, in_image_order};

/// A weighted sum over each window: an average, an interpolation, or a copy.
pub fn blend(name: &'static str, x: &Tensor, axes: Vec<Axis>) -> Result<Tensor> {
    blend_toward(Rows::Outputs, name, x, axes)
}

/// The op is linear, so its backward pass is the same weighted sum, transposed.
fn blend_toward(rows: Rows, name: &'static str, x: &Tensor, axes: Vec<Axis>) -> Result<Tensor> {
    let sums = in_image_order(Window { name, axes: &axes, rows }.blend(x)?, x)?;
    let back = if rows == Rows::Outputs { Rows::Inputs } else { Rows::Outputs };
    Op::new(name, &[x])?.record(sums, move |grad| {
        Ok(vec![Some(Gradient::made_by_op(blend_toward(back, name, &grad, axes.clone())?).into())])
    })
}

/// The largest of each window. It saves the position of each maximum, and not the input.
pub fn window_max(name: &'static str, x: &Tensor, axes: Vec<Axis>) -> Result<Tensor> {
    let op = Op::new(name, &[x])?;
    let window = Window { name, axes: &axes, rows: Rows::Outputs };
    if !op.needs_grad(0) {
        return Ok(in_image_order(window.max(x)?, x)?.into_tensor());
    }
    let [largest, choices] = window.max_with_indices(x)?;
    op.record(in_image_order(largest, x)?, backward_of(name, Maxima { name, axes, choices: choices.into_tensor() }))
}

/// Takes from each window the element at which a max pool found its maximum.
struct Maxima {
    name: &'static str,
    axes: Vec<Axis>,
    choices: Tensor,
}

impl Maxima {
    fn window(&self, rows: Rows) -> Window<'_> {
        Window { name: self.name, axes: &self.axes, rows }
    }
}

impl LinearMap for Maxima {
    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        Ok(self.window(Rows::Outputs).chosen(x, &self.choices)?.into_tensor())
    }

    fn apply_transposed(&self, grad: &Tensor) -> Result<Tensor> {
        Ok(self.window(Rows::Inputs).max_backward(grad, &self.choices)?.into_tensor())
    }
}
