//! InstanceNorm.

use std::ops::RangeInclusive;

use candle_core::{DType, Device, ModuleT, Result, Tensor};
use candle_nn::VarBuilder;

use super::tensors::{TensorSpec, Tensors};
use super::tracking::{NormFuncOptions, tracking_norm};
use crate::config::{Options, options, require};
use crate::layer::declare::{aliases, for_axes};
use crate::layer::outline::{Dims, Fitted, Outline, expect_channels};
use crate::ops::{ChannelNorm, Running, unfit, with_batch};
use crate::random::Generator;
use crate::tree::{Layer, Mode, display_as_layer, stored_mode};

tracking_norm! {
    /// `(x − mean) / √(variance + eps) · weight + bias`, with statistics over `D` axes for each channel of each sample.
    InstanceNormNd<D>(InstanceNormNdOptions) = for_axes!("InstanceNorm", D), false,
    /// As in PyTorch, with none they stay where they are, and batches are never counted.
    momentum
}

aliases! {
    InstanceNormNd: InstanceNorm1d, InstanceNorm2d, InstanceNorm3d;
    InstanceNormNdOptions: InstanceNorm1dOptions, InstanceNorm2dOptions, InstanceNorm3dOptions;
}

/// The forward pass of an [`InstanceNormNd`] with these tensors, for an input with a batch and any number of axes.
/// `running` is the mean and the variance.
pub fn instance_norm(
    x: &Tensor,
    running: Option<(&Tensor, &Tensor)>,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    options: NormFuncOptions,
) -> Result<Tensor> {
    let NormFuncOptions { training, eps, .. } = options.checked("instance_norm")?;
    normalise("instance_norm", x, [weight, bias], options.running(running), training, eps)
}

fn normalise(
    name: &'static str,
    x: &Tensor,
    [weight, bias]: [Option<&Tensor>; 2],
    running: Option<Running>,
    training: bool,
    eps: f64,
) -> Result<Tensor> {
    if (training || running.is_none()) && x.dims().iter().skip(2).all(|&size| size == 1) {
        return Err(unfit(name, x, "a sample's own statistics need more than one value for each channel"));
    }
    let groups = Some(x.dims().get(1).map_or(1, |&channels| channels.max(1)));
    ChannelNorm { name, groups, weight, bias, running, training, eps, centred: true }.apply(x)
}

impl<const D: usize> ModuleT for InstanceNormNd<D> {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        let name = for_axes!("instance_norm", D);
        let options = self.options;
        let running = self.tensors.running(options.momentum).map(|running| Running { batches: None, ..running });
        with_batch(name, x, D, &|batched| {
            options.expect_features(&mut Some(batched.dim(1)?)).map_err(|cause| unfit(name, x, cause))?;
            normalise(name, batched, [self.weight(), self.bias()], running, train, options.eps)
        })
    }
}

impl<const D: usize> Outline for InstanceNormNdOptions<D> {
    fn stored_elements(&self) -> usize {
        self.tensor_spec().elements()
    }

    fn ranks(&self) -> RangeInclusive<usize> {
        D + 1..=D + 2
    }

    fn output_dims(&self, mut dims: Dims) -> Fitted<Dims> {
        let channels = dims.len() - D - 1;
        self.expect_features(&mut dims[channels]).map(|()| dims)
    }
}
