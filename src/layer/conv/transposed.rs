//! Transposed convolutions over one to three axes.

use std::ops::RangeInclusive;

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::VarBuilder;

use super::padding::PaddingMode;
use super::shared::{check_channels, check_parameters, convolution, split_weight};
use crate::backend::{ConvShape, Direction, MAX_EXTENT, Slide};
use crate::config::{Options, PerAxis, Setting, options, require};
use crate::init::{Init, fill_like_linear};
use crate::layer::declare::{aliases, for_axes, functions, require_extents};
use crate::layer::outline::{Dims, Fitted, Outline, expect_channels, resize_axes};
use crate::layer::parameter::parameter;
use crate::ops::{conv, unfit, with_batch};
use crate::random::Generator;
use crate::tensor::saturating_product;
use crate::tree::{Layer, Mode, display_as_layer, stored_mode};

options! {
    /// The options of a [`ConvTransposeNd`].
    ConvTransposeNdOptions<D>(
        /// The input's channels.
        in_channels: usize,
        /// The output's channels.
        out_channels: usize,
        /// The kernel's size.
        kernel_size: PerAxis<D> as impl Into<PerAxis<D>>,
    ) {
        /// How far the kernel moves over the output between inputs.
        stride: PerAxis<D> as impl Into<PerAxis<D>> = 1.into(),
        /// How much is cut from both ends of the output.
        padding: PerAxis<D> as impl Into<PerAxis<D>> = 0.into(),
        /// How much is given back at its far end.
        output_padding: PerAxis<D> as impl Into<PerAxis<D>> = 0.into(),
        /// How many separate convolutions the channels form.
        groups: usize = 1,
        /// Whether there is a bias.
        bias: bool = true,
        /// How far apart the kernel's elements lie.
        dilation: PerAxis<D> as impl Into<PerAxis<D>> = 1.into(),
        /// As in PyTorch, it must be zeros.
        padding_mode: PaddingMode = PaddingMode::Zeros,
        /// How the weight starts. With none it is PyTorch's `U(−b, b)`, where `b = 1 / √fan_in`.
        init: Option<Init> as Init = None,
        /// How the bias starts. With none it is that same uniform.
        bias_init: Option<Init> as Init = None,
    }
    check {
        ConvTransposeNdFuncOptions { stride, padding, output_padding, groups, dilation }.check()?;
        require_extents!(kernel_size, 1);
        check_channels(in_channels, out_channels, groups)?;
        require!(padding_mode == PaddingMode::Zeros, padding_mode, "zeros");
        require!(bias || bias_init.is_none(), bias, "true when there is a bias_init");
    }
}

options! {
    /// The options of [`functional::conv_transpose2d`](crate::functional::conv_transpose2d) and its kin.
    #[derive(Copy)]
    ConvTransposeNdFuncOptions<D> {
        /// How far the kernel moves over the output between inputs.
        stride: PerAxis<D> as impl Into<PerAxis<D>> = 1.into(),
        /// How much is cut from both ends of the output.
        padding: PerAxis<D> as impl Into<PerAxis<D>> = 0.into(),
        /// How much is given back at its far end.
        output_padding: PerAxis<D> as impl Into<PerAxis<D>> = 0.into(),
        /// How many separate convolutions the channels form.
        groups: usize = 1,
        /// How far apart the kernel's elements lie.
        dilation: PerAxis<D> as impl Into<PerAxis<D>> = 1.into(),
    }
    check {
        require_extents!(stride, 1);
        require_extents!(padding, 0);
        require_extents!(dilation, 1);
        require!((1..=MAX_EXTENT).contains(&groups), groups, "from 1 to {MAX_EXTENT}");
        let is_small = (0..D).all(|axis| output_padding[axis] < stride[axis].max(dilation[axis]));
        require!(is_small, output_padding, "less than the stride or the dilation");
    }
}

convolution! {
    /// Each input element adds a copy of the kernel to the output: the gradient of a [`ConvNd`](crate::ConvNd)'s input.
    ///
    /// The weight has the shape `(in_channels, out_channels / groups, kernel_size...)`.
    ConvTransposeNd(ConvTransposeNdOptions) = "ConvTranspose"
}

aliases! {
    ConvTransposeNd: ConvTranspose1d, ConvTranspose2d, ConvTranspose3d;
    ConvTransposeNdOptions: ConvTranspose1dOptions, ConvTranspose2dOptions, ConvTranspose3dOptions;
    ConvTransposeNdFuncOptions: ConvTranspose1dFuncOptions, ConvTranspose2dFuncOptions, ConvTranspose3dFuncOptions;
}

functions! {
    /// The forward pass of a [`ConvTransposeNd`] with these tensors.
    conv_transpose1d, conv_transpose2d, conv_transpose3d(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>),
    ConvTransposeNdFuncOptions
}

impl<const D: usize> ConvTransposeNd<D> {
    /// A layer around these tensors. The forward pass checks them, and the options.
    pub fn new(weight: Tensor, bias: Option<Tensor>, options: ConvTransposeNdFuncOptions<D>) -> Self {
        let ConvTransposeNdFuncOptions { stride, padding, output_padding, groups, dilation } = options;
        let ([inputs, outputs], kernel_size) = split_weight::<D>(&weight);
        let sized =
            ConvTransposeNdOptions::new(inputs, outputs.saturating_mul(groups), kernel_size).bias(bias.is_some());
        let options = ConvTransposeNdOptions { stride, padding, output_padding, groups, dilation, ..sized };
        Self::around(options, weight, bias)
    }
}

impl<const D: usize> ConvTransposeNdOptions<D> {
    fn func_options(&self) -> ConvTransposeNdFuncOptions<D> {
        let Self { stride, padding, output_padding, groups, dilation, .. } = *self;
        ConvTransposeNdFuncOptions { stride, padding, output_padding, groups, dilation }
    }

    fn weight_dims(&self) -> Vec<usize> {
        [&[self.in_channels, self.out_channels / self.groups.max(1)], &self.kernel_size[..]].concat()
    }

    fn apply(&self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        self.func_options().apply(x, weight, bias)
    }
}

impl<const D: usize> ConvTransposeNdFuncOptions<D> {
    fn apply(self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let name = for_axes!("conv_transpose", D);
        let groups = self.groups;
        with_batch(name, x, D, &|batched| {
            check_parameters(name, batched, weight, bias, groups, |_, outputs, groups| outputs * groups)?;
            let ([inputs, outputs], kernel_size) = split_weight::<D>(weight);
            let misfit = |cause| unfit(name, x, cause);
            expect_channels(&mut Some(batched.dim(1)?), "in_channels", inputs).map_err(misfit)?;
            let slides = (0..D).map(|axis| self.slide(axis, batched.dims()[2 + axis], kernel_size[axis]));
            let slides = slides.collect::<Fitted<_>>().map_err(misfit)?;
            let batch = batched.dim(0)?;
            let shape = ConvShape { name, batch, in_channels: outputs * groups, out_channels: inputs, groups, slides };
            conv(&shape, Direction::ToInput, batched, weight, bias)
        })
    }

    /// The window geometry of the plain convolution that this one reverses. That convolution's output is this one's
    /// input, of size `given`.
    fn slide(self, axis: usize, given: usize, kernel: usize) -> Fitted<Slide> {
        let stride = self.stride[axis];
        let dilation = self.dilation[axis];
        let padding = self.padding[axis];
        let covered = (given - 1) * stride + (kernel - 1) * dilation + 1 + self.output_padding[axis];
        let input = covered as isize - 2 * padding as isize;
        if !(1..=MAX_EXTENT as isize).contains(&input) {
            return Err(format!("the output would have a size of {input} along spatial axis {axis}"));
        }
        Ok(Slide { input: input as usize, output: given, kernel, stride, dilation, padding })
    }
}

impl<const D: usize> Outline for ConvTransposeNdOptions<D> {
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
        resize_axes(dims, D, |axis, given| Ok(self.func_options().slide(axis, given, self.kernel_size[axis])?.input))
    }
}
