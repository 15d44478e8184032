//! Convolutions with a group for each input channel, on the window kernel.

use candle_core::{Result, Tensor};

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
    let axes = axes(shape);
    let window = |rows| Window { name: shape.name, axes: &axes, rows };
    // As one sample, with the output's channels.
    let kernels = weight.transpose(0, 1)?;
    let dtype = source.dtype();
    if direction == Direction::ToOutput {
        return window(Rows::Outputs).weigh(&repeated(shape, source)?, &kernels, bias, dtype);
    }
    if multiplier(shape) == 1 {
        return window(Rows::Inputs).weigh(source, &kernels, bias, dtype);
    }
    let wide = compute_dtype(dtype);
    let parts = window(Rows::Inputs).weigh(source, &kernels, None, wide)?.into_tensor();
    let parts = Order::ChannelsLast.stored_view(&parts)?.reshape(((), multiplier(shape)))?;
    let sums = sum_rows(&parts, 1, wide)?.into_tensor().reshape(((), shape.in_channels))?;
    let sums = match bias {
        Some(bias) => add(&sums, bias, dtype)?,
        None => cast(&sums, dtype)?,
    };
    Ok(sums.with_shape(Order::ChannelsLast.stored(shape.input_dims())).stored_as(Order::ChannelsLast))
}

pub fn correlate(shape: &ConvShape, input: &Tensor, output: &Tensor) -> Result<Fresh> {
    let wide = compute_dtype(input.dtype());
    let window = Window { name: shape.name, axes: &axes(shape), rows: Rows::KernelTaps };
    let of_samples = window.weigh(&repeated(shape, input)?, output, None, wide)?.into_tensor();
    let of_samples = Order::ChannelsLast.stored_view(&of_samples)?.reshape((shape.batch, ()))?;
    let by_tap = sum_columns(&of_samples, wide)?.with_shape((shape.kernel_taps(), shape.out_channels));
    Ok(cast(&by_tap.into_tensor().t()?, input.dtype())?.with_shape(shape.weight_dims()))
}

fn axes(shape: &ConvShape) -> Vec<Axis> {
    shape.slides.iter().map(|&slide| slide.into()).collect()
}

/// How many output channels each input channel has.
fn multiplier(shape: &ConvShape) -> usize {
    shape.out_channels / shape.in_channels
}

/// The input with a channel for each of the output's.
fn repeated(shape: &ConvShape, input: &Tensor) -> Result<Tensor> {
    if multiplier(shape) == 1 {
        return Ok(input.clone());
    }
    let elements = Order::ChannelsLast.stored_view(&channels_last(input, input.dtype())?)?.reshape(((), 1))?;
    let copies = elements.broadcast_as((input.elem_count(), multiplier(shape)))?;
    let mut dims = shape.input_dims();
    dims[1] = shape.out_channels;
    Ok(Order::ChannelsLast.logical_view(reshaped(&copies, Order::ChannelsLast.stored(dims))?))
}
