//! PyTorch's BatchNorm.

use std::ops::RangeInclusive;

use candle_core::{DType, Device, ModuleT, Result, Tensor, bail};
use candle_nn::VarBuilder;

use super::tensors::{TensorSpec, Tensors};
use super::tracking::{NormFuncOptions, tracking_norm};
use crate::backend::collective::other_ranks;
use crate::config::{Options, options, require};
use crate::layer::declare::{aliases, for_axes};
use crate::layer::outline::{Dims, Fitted, Outline, expect_channels, output_shape};
use crate::ops::{ChannelNorm, unfit};
use crate::random::Generator;
use crate::tree::{Layer, Mode, display_as_layer, stored_mode};

tracking_norm! {
    /// `(x − mean) / √(variance + eps) · weight + bias`, with each channel's statistics over the batch and `D` axes.
    BatchNormNd<D>(BatchNormNdOptions) = for_axes!("BatchNorm", D), true,
    /// With none, all batches so far weigh the same.
    momentum
}

tracking_norm! {
    /// A [`BatchNormNd`] over any number of axes, whose statistics in training are those of all
    /// [ranks](crate::parallel)' batches together. In a process that is alone it is a plain one.
    SyncBatchNorm(SyncBatchNormOptions) = "SyncBatchNorm", true,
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
    let running = options.running(running);
    normalise(
        ChannelNorm { name: "batch_norm", groups: None, weight, bias, running, training, eps, centred: true },
        x,
        false,
    )
}

/// Makes each [`BatchNormNd`] of `model` work as a [`SyncBatchNorm`] does. Like the mode, this is not saved.
///
/// It is an error if `model` has none, or has candle-nn's kind, and then nothing changes.
pub fn convert_sync_batchnorm(model: &mut dyn Layer) -> Result<()> {
    fn tensors_of<const D: usize>(layer: &mut dyn Layer) -> Option<&mut Tensors> {
        Some(&mut layer.downcast_mut::<BatchNormNd<D>>()?.tensors)
    }
    if model.modules().into_iter().any(|layer| layer.name() == "BatchNorm") {
        bail!("convert_sync_batchnorm: candle-nn's BatchNorm can't be converted; use BatchNorm1d, 2d or 3d")
    }
    let mut has_any = false;
    model.apply(&mut |_, layer| {
        has_any |= layer.downcast_ref::<SyncBatchNorm>().is_some();
        for tensors_of in [tensors_of::<1>, tensors_of::<2>, tensors_of::<3>] {
            if let Some(tensors) = tensors_of(layer) {
                tensors.spans_ranks = true;
                has_any = true;
            }
        }
        Ok(())
    })?;
    if !has_any {
        bail!("convert_sync_batchnorm: this {} has no BatchNorm1d, 2d or 3d", model.name())
    }
    Ok(())
}

fn normalise(norm: ChannelNorm, x: &Tensor, spans_ranks: bool) -> Result<Tensor> {
    let name = norm.name;
    if !norm.training && norm.running.is_some() {
        return norm.apply(x);
    }
    if norm.eps == 0.0 {
        bail!("{name}: eps must be more than 0 to use a batch's own statistics")
    }
    if spans_ranks && norm.training && other_ranks(name)?.is_some() {
        return norm.apply_across_ranks(x);
    }
    check_has_variance(name, x)?;
    norm.apply(x)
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
        normalise(self.tensors.batch_norm(name, options.momentum, options.eps, train), x, self.tensors.spans_ranks)
    }
}

impl ModuleT for SyncBatchNorm {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        const NAME: &str = "sync_batch_norm";
        output_shape(NAME, x, &self.options)?;
        normalise(self.tensors.batch_norm(NAME, self.options.momentum, self.options.eps, train), x, true)
    }
}

impl Outline for SyncBatchNormOptions {
    fn stored_elements(&self) -> usize {
        self.tensor_spec().elements()
    }

    fn ranks(&self) -> RangeInclusive<usize> {
        2..=usize::MAX
    }

    fn output_dims(&self, mut dims: Dims) -> Fitted<Dims> {
        self.expect_features(&mut dims[1]).map(|()| dims)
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
