//! Convolutions on the CPU's own kernel. Half types are widened to f32 or taken in pairs, and rounded once.

use candle_core::{DType, Result, Tensor};

use super::shape::{ConvShape, Direction};
use crate::backend::basic::{cast, channels_last, dense};
use crate::backend::cpu::{self, pairing};
use crate::tensor::{Fresh, Order, elements};

pub fn convolve(
    shape: &ConvShape,
    direction: Direction,
    source: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
) -> Result<Fresh> {
    let dtype = source.dtype();
    let bias = bias.map(elements::<f32>).transpose()?;
    let target = match pairing::of_channels(shape, direction, dtype)? {
        Some((shape, pairs)) => {
            let source = pairing::pack(&pixels(source, dtype)?, source.rank() - 1)?;
            let weight = pairing::pack(&dense(weight, dtype)?, if direction == Direction::ToOutput { 1 } else { 0 })?;
            cpu::convolve(&shape, direction, &source, &weight, bias.as_deref(), Some(pairs))?
        }
        None => {
            let weight = dense(weight, DType::F32)?;
            cpu::convolve(shape, direction, &pixels(source, DType::F32)?, &weight, bias.as_deref(), None)?
        }
    };
    Ok(rounded(target, dtype)?.stored_as(Order::ChannelsLast))
}

pub fn correlate(shape: &ConvShape, input: &Tensor, output: &Tensor) -> Result<Fresh> {
    let dtype = input.dtype();
    let paired = |tensor| pairing::pack(&pixels(tensor, dtype)?, 0);
    let gradient = match pairing::of_samples(shape, dtype)? {
        Some((shape, pairs)) => cpu::correlate(&shape, &paired(input)?, &paired(output)?, Some(pairs))?,
        None => cpu::correlate(shape, &pixels(input, DType::F32)?, &pixels(output, DType::F32)?, None)?,
    };
    rounded(gradient, dtype)
}

/// Contiguous, with the channels as the last dimension.
fn pixels(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    Order::ChannelsLast.stored_view(&channels_last(tensor, dtype)?)
}

fn rounded(wide: Fresh, dtype: DType) -> Result<Fresh> {
    if dtype == DType::F32 { Ok(wide) } else { cast(&wide.into_tensor(), dtype) }
}
