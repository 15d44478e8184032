//! Each of a convolution's three tensors from the other two, by whichever method suits the shape and the device.

use candle_core::{DType, Result, Tensor, bail};

use super::shape::{ConvShape, Direction};
use super::{depthwise, direct, im2col};
use crate::backend::basic::cast_in;
use crate::tensor::{Backend, Fresh, Order, check_size};

enum Method {
    Depthwise,
    /// The CPU's own kernel, in f32.
    Direct,
    /// Patches gathered for a library's matrix product.
    Im2col,
}

impl Method {
    fn choose(shape: &ConvShape, like: &Tensor) -> Self {
        let has_better_product = Backend::of(like.device()).is_gpu() || cfg!(feature = "cblas");
        if shape.groups > 1 && shape.groups == shape.in_channels.min(shape.out_channels) {
            Self::Depthwise
        } else if has_better_product || like.dtype() == DType::F64 {
            Self::Im2col
        } else {
            Self::Direct
        }
    }
}

/// The output from the input, or the reverse, with its channels last. `bias` has a value for each channel.
pub fn convolve(
    shape: &ConvShape,
    direction: Direction,
    source: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
) -> Result<Fresh> {
    let [source_dims, target_dims] = shape.source_and_target_dims(direction);
    check(shape, &[(source, &source_dims), (weight, &shape.weight_dims())])?;
    if let Some(bias) = bias {
        check(shape, &[(source, &source_dims), (bias, &target_dims[1..2])])?;
    }
    check_size(&target_dims)?;
    let source = &source.detach();
    let weight = &weight.detach();
    let bias = bias.map(Tensor::detach);
    if source_dims.contains(&0) || target_dims.contains(&0) {
        return only_bias(&target_dims, bias.as_ref(), source);
    }
    let convolve = match Method::choose(shape, source) {
        Method::Depthwise => depthwise::convolve,
        Method::Direct => direct::convolve,
        Method::Im2col => im2col::convolve,
    };
    convolve(shape, direction, source, weight, bias.as_ref())
}

/// The weight's gradient, given the input and the output's gradient. It is contiguous.
pub fn correlate(shape: &ConvShape, input: &Tensor, output: &Tensor) -> Result<Fresh> {
    check(shape, &[(input, &shape.input_dims()), (output, &shape.output_dims())])?;
    if input.elem_count() == 0 || output.elem_count() == 0 {
        return Fresh::zeros(shape.weight_dims().into(), input.dtype(), input.device());
    }
    let correlate = match Method::choose(shape, input) {
        Method::Depthwise => depthwise::correlate,
        Method::Direct => direct::correlate,
        Method::Im2col => im2col::correlate,
    };
    correlate(shape, &input.detach(), &output.detach())
}

fn only_bias(dims: &[usize], bias: Option<&Tensor>, like: &Tensor) -> Result<Fresh> {
    let Some(bias) = bias else { return Fresh::zeros(dims.into(), like.dtype(), like.device()) };
    let mut spread = vec![1; dims.len()];
    spread[1] = dims[1];
    cast_in(Order::ChannelsLast, &bias.reshape(spread)?.broadcast_as(dims)?, like.dtype())
}

/// The kernels rely on these shapes.
fn check(shape: &ConvShape, operands: &[(&Tensor, &[usize])]) -> Result<()> {
    let splits = |channels: usize| shape.groups > 0 && channels.is_multiple_of(shape.groups);
    let first = operands[0].0;
    let fits = |(tensor, dims): &(&Tensor, &[usize])| {
        tensor.dims() == *dims && tensor.dtype() == first.dtype() && tensor.device().same_device(first.device())
    };
    if !operands.iter().all(fits) || !splits(shape.in_channels) || !splits(shape.out_channels) {
        bail!("{}: the operands {operands:?} don't fit {} groups", shape.name, shape.groups)
    }
    Ok(())
}
