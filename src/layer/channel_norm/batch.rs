//! PyTorch's BatchNorm.

use std::ops::RangeInclusive;

use candle_core::{DType, Device, ModuleT, Result, Tensor, bail};
use candle_nn::VarBuilder;

use super::tensors::{TensorSpec, Tensors};
use super::tracking::{NormFuncOptions, tracking_norm};
use crate::config::{Options, options, require};
use crate::layer::declare::{aliases, for_axes};
use crate::layer::outline::{Dims, Fitted, Outline, expect_channels};
use crate::ops::{ChannelNorm, Running, unfit};
use crate::random::Generator;
use crate::tree::{Layer, Mode, display_as_layer, stored_mode};

tracking_norm! {
    /// `(x − mean) / √(variance + eps) · weight + bias`, with each channel's statistics over the batch and `D` axes.
    BatchNormNd(BatchNormNdOptions) = "BatchNorm", true,
    /// With none, all batches so far weigh the same.
    momentum
}

aliases! {
    BatchNormNd: BatchNorm1d, BatchNorm2d, BatchNorm3d;
    BatchNormNdOptions: BatchNorm1dOptions, BatchNorm2dOptions, BatchNorm3dOptions;
}

/// The forward pass of a [`BatchNormNd`] with these tensors, over any number of axes. `running` is the mean and the
/// variance.
pub fn batch_norm(
    x: &Tensor,
    running: Option<(&Tensor, &Tensor)>,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    options: NormFuncOptions,
) -> Result<Tensor> {
    let NormFuncOptions { training, eps, .. } = options.checked("batch_norm")?;
    normalise("batch_norm", x, [weight, bias], options.running(running), training, eps)
}

fn normalise(
    name: &'static str,
    x: &Tensor,
    [weight, bias]: [Option<&Tensor>; 2],
    running: Option<Running>,
    training: bool,
    eps: f64,
) -> Result<Tensor> {
    if training || running.is_none() {
        check_has_variance(name, x)?;
        if eps == 0.0 {
            bail!("{name}: eps must be more than 0 to use a batch's own statistics")
        }
    }
    ChannelNorm { name, groups: None, weight, bias, running, training, eps, centred: true }.apply(x)
}

pub(super) fn check_has_variance(name: &str, x: &Tensor) -> Result<()> {
    if x.elem_count() > 0 && x.dims().get(1) == Some(&x.elem_count()) {
        return Err(unfit(name, x, "a batch's own statistics need more than one value for each channel"));
    }
    Ok(())
}

impl<const D: usize> ModuleT for BatchNormNd<D> {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        let name = for_axes!("batch_norm", D);
        let options = self.options;
        if !options.ranks().contains(&x.rank()) {
            let spatial = if D == 1 { "at most 1 spatial size".into() } else { format!("{D} spatial sizes") };
            return Err(unfit(name, x, format_args!("it needs a batch, channels and {spatial}")));
        }
        options.expect_features(&mut Some(x.dim(1)?)).map_err(|cause| unfit(name, x, cause))?;
        normalise(name, x, [self.weight(), self.bias()], self.tensors.running(options.momentum), train, options.eps)
    }
}

impl<const D: usize> Outline for BatchNormNdOptions<D> {
    fn stored_elements(&self) -> usize {
        self.tensor_spec().elements()
    }

    fn ranks(&self) -> RangeInclusive<usize> {
        if D == 1 { 2..=3 } else { D + 2..=D + 2 }
    }

    fn output_dims(&self, mut dims: Dims) -> Fitted<Dims> {
        self.expect_features(&mut dims[1]).map(|()| dims)
    }
}
