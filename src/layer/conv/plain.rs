//! Convolutions over one to three axes.

use std::ops::RangeInclusive;

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::VarBuilder;

use super::padding::{Padding, PaddingMode};
use super::shared::{check_channels, check_parameters, convolution, split_weight};
use crate::backend::{Axis, ConvShape, Direction, MAX_EXTENT, Slide};
use crate::config::{Options, PerAxis, Setting, options, require};
use crate::init::{Init, fill_like_linear};
use crate::layer::declare::{aliases, for_axes, functions, require_extents};
use crate::layer::outline::{Dims, Fitted, Outline, expect_channels, resize_axes};
use crate::layer::parameter::parameter;
use crate::ops::{blend, conv, unfit, with_batch};
use crate::random::Generator;
use crate::tensor::saturating_product;
use crate::tree::{Layer, Mode, display_as_layer, stored_mode};

options! {
    /// The options of a [`ConvNd`].
    ConvNdOptions<D>(
        /// The input's channels.
        in_channels: usize,
        /// The output's channels.
        out_channels: usize,
        /// The kernel's size.
        kernel_size: PerAxis<D> as impl Into<PerAxis<D>>,
    ) {
        /// How far the kernel moves between outputs.
        stride: PerAxis<D> as impl Into<PerAxis<D>> = 1.into(),
        /// How much is added around the input.
        padding: Padding<D> as impl Into<Padding<D>> = 0.into(),
        /// How far apart the kernel's elements lie.
        dilation: PerAxis<D> as impl Into<PerAxis<D>> = 1.into(),
        /// How many separate convolutions the channels form. With `in_channels` it is a depthwise one.
        groups: usize = 1,
        /// Whether there is a bias.
        bias: bool = true,
        /// What the padding holds.
        padding_mode: PaddingMode = PaddingMode::Zeros,
        /// How the weight starts. With none it is PyTorch's `U(−b, b)`, where `b = 1 / √fan_in`.
        init: Option<Init> as Init = None,
        /// How the bias starts. With none it is that same uniform.
        bias_init: Option<Init> as Init = None,
    }
    check {
        ConvNdFuncOptions { stride, padding, dilation, groups }.check()?;
        require_extents!(kernel_size, 1);
        check_channels(in_channels, out_channels, groups)?;
        require!(bias || bias_init.is_none(), bias, "true when there is a bias_init");
    }
}

options! {
    /// The options of [`functional::conv2d`](crate::functional::conv2d) and its kin.
    #[derive(Copy)]
    ConvNdFuncOptions<D> {
        /// How far the kernel moves between outputs.
        stride: PerAxis<D> as impl Into<PerAxis<D>> = 1.into(),
        /// How many zeros are added around the input.
        padding: Padding<D> as impl Into<Padding<D>> = 0.into(),
        /// How far apart the kernel's elements lie.
        dilation: PerAxis<D> as impl Into<PerAxis<D>> = 1.into(),
        /// How many separate convolutions the channels form.
        groups: usize = 1,
    }
    check {
        require_extents!(stride, 1);
        require_extents!(dilation, 1);
        require!((1..=MAX_EXTENT).contains(&groups), groups, "from 1 to {MAX_EXTENT}");
        require!(padding != Padding::Same || *stride == [1; D], stride, "1 when padding is \"same\"");
    }
}

convolution! {
    /// `output[o] = bias[o] + Σᵢ weight[o, i] ⋆ input[i]`, where `⋆` is the cross-correlation over `D` axes.
    ///
    /// The weight has the shape `(out_channels, in_channels / groups, kernel_size...)`.
    ConvNd(ConvNdOptions) = "Conv"
}

aliases! {
    ConvNd: Conv1d, Conv2d, Conv3d;
    ConvNdOptions: Conv1dOptions, Conv2dOptions, Conv3dOptions;
    ConvNdFuncOptions: Conv1dFuncOptions, Conv2dFuncOptions, Conv3dFuncOptions;
}

functions! {
    /// The forward pass of a [`ConvNd`] with these tensors.
    conv1d, conv2d, conv3d(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>), ConvNdFuncOptions
}

impl<const D: usize> ConvNd<D> {
    /// A layer around these tensors. The forward pass checks them, and the options.
    pub fn new(weight: Tensor, bias: Option<Tensor>, options: ConvNdFuncOptions<D>) -> Self {
        let ConvNdFuncOptions { stride, padding, dilation, groups } = options;
        let ([outputs, inputs], kernel_size) = split_weight::<D>(&weight);
        let sized = ConvNdOptions::new(inputs.saturating_mul(groups), outputs, kernel_size);
        let options = ConvNdOptions { stride, padding, dilation, groups, bias: bias.is_some(), ..sized };
        Self::around(options, weight, bias)
    }
}

impl<const D: usize> ConvNdOptions<D> {
    fn func_options(&self) -> ConvNdFuncOptions<D> {
        let Self { stride, padding, dilation, groups, .. } = *self;
        ConvNdFuncOptions { stride, padding, dilation, groups }
    }

    fn weight_dims(&self) -> Vec<usize> {
        [&[self.out_channels, self.in_channels / self.groups.max(1)], &self.kernel_size[..]].concat()
    }

    fn apply(&self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        self.func_options().apply_padding_with(self.padding_mode, x, weight, bias)
    }
}

impl<const D: usize> ConvNdFuncOptions<D> {
    fn apply(self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        self.apply_padding_with(PaddingMode::Zeros, x, weight, bias)
    }

    fn apply_padding_with(
        self,
        mode: PaddingMode,
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
    ) -> Result<Tensor> {
        let name = for_axes!("conv", D);
        let groups = self.groups;
        with_batch(name, x, D, &|batched| {
            check_parameters(name, batched, weight, bias, groups, |outputs, _, _| outputs)?;
            let ([out_channels, inputs], kernel_size) = split_weight::<D>(weight);
            let in_channels = inputs * groups;
            let misfit = |cause| unfit(name, x, cause);
            expect_channels(&mut Some(batched.dim(1)?), "in_channels", in_channels).map_err(misfit)?;

            let mut slides = Vec::new();
            let mut borders = Vec::new();
            for (axis, &input) in batched.dims()[2..].iter().enumerate() {
                let (slide, border) = self.slide(mode, axis, input, kernel_size[axis]).map_err(misfit)?;
                slides.push(slide);
                borders.extend(border);
            }
            let padded = if borders.is_empty() { batched.clone() } else { blend(name, batched, borders)? };
            let shape = ConvShape { name, batch: batched.dim(0)?, in_channels, out_channels, groups, slides };
            conv(&shape, Direction::ToOutput, &padded, weight, bias)
        })
    }

    /// The window geometry along `axis`, and any padding other than zeros, which must be applied first.
    fn slide(self, mode: PaddingMode, axis: usize, input: usize, kernel: usize) -> Fitted<(Slide, Option<Axis>)> {
        let stride = self.stride[axis];
        let dilation = self.dilation[axis];
        let span = (kernel - 1) * dilation + 1;
        let [before, after] = self.padding.amounts(axis, span);
        let padded = before + input + after;
        if span > padded {
            return Err(format!(
                "the kernel spans {span} along spatial axis {axis}, and the padded input only {padded}"
            ));
        }
        let slide = Slide { input, output: (padded - span) / stride + 1, kernel, stride, dilation, padding: before };
        Ok(match mode.axis(input, [before, after])? {
            Some(border) => (Slide { input: padded, padding: 0, ..slide }, Some(border)),
            None => (slide, None),
        })
    }
}

impl<const D: usize> Outline for ConvNdOptions<D> {
    fn stored_elements(&self) -> usize {
        self.parameter_count()
    }

    fn ranks(&self) -> RangeInclusive<usize> {
        D + 1..=D + 2
    }

    fn output_dims(&self, mut dims: Dims) -> Fitted<Dims> {
        let channels = dims.len() - D - 1;
        expect_channels(&mut dims[channels], "in_channels", self.in_channels)?;
        dims[channels] = Some(self.out_channels);
        resize_axes(dims, D, |axis, input| {
            let (slide, _) = self.func_options().slide(self.padding_mode, axis, input, self.kernel_size[axis])?;
            Ok(slide.output)
        })
    }
}
