//! Ops whose every output pixel comes from a window of input pixels. The input is `(batch, channels, sizes...)`.

use candle_core::{DType, Result, Tensor};

use super::dtype::to_dtype;
use super::indexing::{gather, scatter};
use super::indices::MAX_EXACT_INDEX;
use super::linear_map::{LinearMap, backward_of};
use super::spatial::unfit;
use crate::autograd::{Gradient, Op, Term, requires_grad};
use crate::backend::{Axis, Rows, Window, arange, cast, filled, in_image_order};
use crate::tensor::{compute_dtype, saturating_product};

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
    if requires_grad(x) {
        return Ok(maxima(name, x, axes)?.0);
    }
    Ok(in_image_order(Window { name, axes: &axes, rows: Rows::Outputs }.max(x)?, x)?.into_tensor())
}

/// [`window_max`], and in u32 the place of each maximum among the pixels of its channel.
pub fn window_max_with_indices(name: &'static str, x: &Tensor, axes: Vec<Axis>) -> Result<(Tensor, Tensor)> {
    let sizes = &x.dims()[2..];
    let pixels = saturating_product(sizes.iter().copied());
    if pixels > MAX_EXACT_INDEX {
        return Err(unfit(name, x, format_args!("indices count at most {MAX_EXACT_INDEX} pixels")));
    }
    let (largest, maxima) = maxima(name, x, axes)?;
    let places = arange(pixels, compute_dtype(x.dtype()), x.device())?.reshape(sizes)?;
    Ok((largest, to_dtype(&maxima.apply(&places.broadcast_as(x.shape())?)?, DType::U32)?))
}

fn maxima(name: &'static str, x: &Tensor, axes: Vec<Axis>) -> Result<(Tensor, Maxima)> {
    let op = Op::new(name, &[x])?;
    let [largest, choices] = Window { name, axes: &axes, rows: Rows::Outputs }.max_with_indices(x)?;
    let maxima = Maxima { name, axes, choices: choices.into_tensor() };
    Ok((op.record(in_image_order(largest, x)?, backward_of(name, maxima.clone()))?, maxima))
}

/// Takes from each window the element at which a max pool found its maximum.
#[derive(Clone)]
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

/// Rows of `pixels` zeros, with each element of the matrix `x` at its index. As in PyTorch, all the elements that name
/// a pixel get its gradient, though only the last is written.
pub fn unpool(name: &'static str, x: &Tensor, indices: &Tensor, pixels: usize) -> Result<Tensor> {
    let mut op = Op::new(name, &[x])?;
    let indices = op.save(indices);
    let zeros = filled(0.0, (), x.dtype(), x.device())?.broadcast_as((x.dim(0)?, pixels))?;
    let placed = cast(&scatter(&zeros, &indices, &x.detach(), 1)?, x.dtype())?;
    op.record(placed, move |grad| Ok(vec![Some(Term::made_by_op(gather(&grad, &indices, 1)?))]))
}
