//! Convolutions on the CPU's own kernel. Half types are widened to f32, and rounded once.

use candle_core::{DType, Result, Tensor};

use super::shape::{ConvShape, Direction};
use crate::backend::basic::{cast, channels_last, dense};
use crate::backend::cpu;
use crate::tensor::{Fresh, Order, elements};

pub fn convolve(
    shape: &ConvShape,
    direction: Direction,
    source: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
) -> Result<Fresh> {
    let weight = dense(weight, DType::F32)?;
    let bias = bias.map(elements::<f32>).transpose()?;
    let target = cpu::convolve(shape, direction, &pixels(source)?, &weight, bias.as_deref())?;
    Ok(rounded(target, source.dtype())?.stored_as(Order::ChannelsLast))
}

pub fn correlate(shape: &ConvShape, input: &Tensor, output: &Tensor) -> Result<Fresh> {
    rounded(cpu::correlate(shape, &pixels(input)?, &pixels(output)?)?, input.dtype())
}

/// Contiguous f32, with the channels as the last dimension.
fn pixels(tensor: &Tensor) -> Result<Tensor> {
    Order::ChannelsLast.stored_view(&channels_last(tensor, DType::F32)?)
}

fn rounded(wide: Fresh, dtype: DType) -> Result<Fresh> {
    if dtype == DType::F32 { Ok(wide) } else { cast(&wide.into_tensor(), dtype) }
}
