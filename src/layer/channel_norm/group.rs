//! GroupNorm.

use std::ops::RangeInclusive;

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::VarBuilder;

use super::tensors::{TensorSpec, Tensors};
use crate::config::{Options, options, require};
use crate::layer::outline::{Dims, Fitted, Outline, expect_channels};
use crate::ops::{ChannelNorm, unfit};
use crate::random::Generator;
use crate::tree::{Layer, Mode, display_as_layer, stored_mode};

options! {
    /// The options of a [`GroupNorm`].
    #[derive(Copy)]
    GroupNormOptions(
        /// How many groups the channels form.
        num_groups: usize,
        /// The input's channels.
        num_channels: usize,
    ) {
        /// What is added to the variance.
        eps: f64 = 1e-5,
        /// Whether there are learnt parameters.
        affine: bool = true,
        /// Whether those include a bias.
        bias: bool = true,
    }
    check {
        require!(num_groups > 0, num_groups, "at least 1");
        require!(num_channels.is_multiple_of(num_groups), num_channels, "a multiple of num_groups ({num_groups})");
        require!(eps >= 0.0, eps, "at least 0");
    }
}

/// `(x − mean) / √(variance + eps) · weight + bias`, with statistics for each group of channels of each sample.
///
/// Its tensors may be in f32 while the input is in f16 or bf16.
#[derive(Clone, Debug)]
pub struct GroupNorm {
    options: GroupNormOptions,
    tensors: Tensors,
    mode: Mode,
}

impl GroupNormOptions {
    /// A new layer, with a weight of ones and a bias of zeros. It draws nothing.
    pub fn build(&self, dtype: DType, device: &Device, _: &mut Generator) -> Result<GroupNorm> {
        let options = self.checked("GroupNorm")?;
        Ok(GroupNorm { options, tensors: self.tensor_spec().build("GroupNorm", dtype, device)?, mode: Mode::default() })
    }

    /// A layer around the tensors of `builder`.
    pub fn build_from(&self, builder: VarBuilder) -> Result<GroupNorm> {
        let options = self.checked("GroupNorm")?;
        Ok(GroupNorm { options, tensors: self.tensor_spec().build_from(builder)?, mode: Mode::default() })
    }

    fn tensor_spec(&self) -> TensorSpec {
        TensorSpec { channels: self.num_channels, affine: self.affine, bias: self.bias, statistics: false }
    }
}

/// What [`candle_nn::group_norm()`] makes, on this crate's op.
pub fn group_norm(num_groups: usize, num_channels: usize, eps: f64, builder: VarBuilder) -> Result<GroupNorm> {
    GroupNormOptions::new(num_groups, num_channels).eps(eps).build_from(builder)
}

/// The forward pass of a [`GroupNorm`] with these tensors.
pub fn group_norm_of(
    x: &Tensor,
    num_groups: usize,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    eps: f64,
) -> Result<Tensor> {
    let name = "group_norm";
    if x.rank() >= 2 && x.elem_count() == num_groups && x.dim(1)? == num_groups {
        return Err(unfit(name, x, "the statistics need more than one value for each group"));
    }
    ChannelNorm { name, groups: Some(num_groups), weight, bias, running: None, training: true, eps, centred: true }
        .apply(x)
}

impl GroupNorm {
    /// The options.
    pub fn options(&self) -> &GroupNormOptions {
        &self.options
    }

    /// The weight, with `affine`.
    pub fn weight(&self) -> Option<&Tensor> {
        self.tensors.weight.as_ref()
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.tensors.bias.as_ref()
    }
}

impl Module for GroupNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        group_norm_of(x, self.options.num_groups, self.weight(), self.bias(), self.options.eps)
    }
}

impl Layer for GroupNorm {
    stored_mode!();
    crate::impl_layer!(@members tensors: Parameter,);

    fn own_settings(&self) -> String {
        self.options.describe()
    }

    fn reset_own(&mut self, generator: &mut Generator) -> Result<()> {
        self.tensors.reset(generator)
    }
}

display_as_layer!(GroupNorm);

impl Outline for GroupNormOptions {
    fn stored_elements(&self) -> usize {
        self.tensor_spec().elements()
    }

    fn ranks(&self) -> RangeInclusive<usize> {
        2..=usize::MAX
    }

    fn output_dims(&self, mut dims: Dims) -> Fitted<Dims> {
        if self.affine {
            expect_channels(&mut dims[1], "num_channels", self.num_channels)?;
        }
        match dims[1].filter(|channels| !channels.is_multiple_of(self.num_groups)) {
            Some(channels) => Err(format!("its {channels} channels can't form {} groups", self.num_groups)),
            None => Ok(dims),
        }
    }
}
