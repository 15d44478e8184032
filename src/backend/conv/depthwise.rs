//! Convolutions with a group for each channel of the input or of the output, on the window kernel.
//!
//! The kernel pairs channels one to one. So the side with fewer is repeated when it is read, and summed when written.

use candle_core::{DType, Result, Tensor};

use super::shape::{ConvShape, Direction};
use crate::backend::basic::{add, cast, channels_last, reshaped};
use crate::backend::sums::{sum_columns, sum_rows};
use crate::backend::window::axis::Axis;
use crate::backend::window::launch::Window;
use crate::backend::window::table::Rows;
use crate::tensor::{Fresh, Order, compute_dtype};

pub fn convolve(
    shape: &ConvShape,
    direction: Direction,
    source: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
) -> Result<Fresh> {
    let rows = if direction == Direction::ToOutput { Rows::Outputs } else { Rows::Inputs };
    let window = Window { name: shape.name, axes: &axes(shape), rows };
    let kernels = reshaped(weight, [&[1, kernel_count(shape)], &weight.dims()[2..]].concat())?;
    let source = repeated(source, kernel_count(shape))?;
    let dtype = source.dtype();
    let [_, target_dims] = shape.source_and_target_dims(direction);
    if target_dims[1] == kernel_count(shape) {
        return window.depthwise(&source, &kernels, bias, dtype);
    }
    let parts = window.depthwise(&source, &kernels, None, compute_dtype(dtype))?.into_tensor();
    summed(&parts, target_dims, bias, dtype)
}

pub fn correlate(shape: &ConvShape, input: &Tensor, output: &Tensor) -> Result<Fresh> {
    let wide = compute_dtype(input.dtype());
    let kernels = kernel_count(shape);
    let window = Window { name: shape.name, axes: &axes(shape), rows: Rows::KernelTaps };
    let of_samples =
        window.depthwise(&repeated(input, kernels)?, &repeated(output, kernels)?, None, wide)?.into_tensor();
    let of_samples = Order::ChannelsLast.stored_view(&of_samples)?.reshape((shape.batch, ()))?;
    let by_tap = sum_columns(&of_samples, wide)?.with_shape((shape.kernel_taps(), kernels));
    Ok(cast(&by_tap.into_tensor().t()?, input.dtype())?.with_shape(shape.weight_dims()))
}

fn axes(shape: &ConvShape) -> Vec<Axis> {
    shape.slides.iter().map(|&slide| slide.into()).collect()
}

fn kernel_count(shape: &ConvShape) -> usize {
    shape.in_channels.max(shape.out_channels)
}

/// `x` with each channel repeated, until it has `channels`.
fn repeated(x: &Tensor, channels: usize) -> Result<Tensor> {
    let copies = channels / x.dim(1)?;
    if copies == 1 {
        return Ok(x.clone());
    }
    let elements = Order::ChannelsLast.stored_view(&channels_last(x, x.dtype())?)?.reshape(((), 1))?;
    let elements = elements.broadcast_as((x.elem_count(), copies))?;
    let mut dims = x.dims().to_vec();
    dims[1] = channels;
    Ok(Order::ChannelsLast.logical_view(reshaped(&elements, Order::ChannelsLast.stored(dims))?))
}

/// Adds up neighbouring channels of `parts`, which leaves the shape `dims`.
fn summed(parts: &Tensor, dims: Vec<usize>, bias: Option<&Tensor>, dtype: DType) -> Result<Fresh> {
    let channels = dims[1];
    let parts = Order::ChannelsLast.stored_view(parts)?.reshape(((), parts.dim(1)? / channels))?;
    let sums = sum_rows(&parts, 1, parts.dtype())?.into_tensor().reshape(((), channels))?;
    let sums = match bias {
        Some(bias) => add(&sums, bias, dtype)?,
        None => cast(&sums, dtype)?,
    };
    Ok(sums.with_shape(Order::ChannelsLast.stored(dims)).stored_as(Order::ChannelsLast))
}
