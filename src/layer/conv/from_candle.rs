//! From candle-nn's convolutions, some of whose gradients are wrong, to ours.

use candle_core::{Module, Result, Tensor};
use candle_nn::{Conv1dConfig, Conv2dConfig, ConvTranspose1dConfig, ConvTranspose2dConfig, VarBuilder};

use super::plain::{Conv1d, Conv1dFuncOptions, Conv2d, Conv2dFuncOptions};
use super::transposed::{ConvTranspose1d, ConvTranspose1dFuncOptions, ConvTranspose2d, ConvTranspose2dFuncOptions};
use crate::config::{Options, Setting};
use crate::ops::reshape;
use crate::tree::Layer;

macro_rules! from_candle {
    ($($name:ident, $config:ident { $($field:ident),+ } => $options:ident, $($constructor:ident),+;)+) => {
        $(
            impl From<$config> for $options {
                fn from(config: $config) -> Self {
                    Self::default()$(.$field(config.$field))+
                }
            }

            /// Shares the tensors.
            impl From<candle_nn::$name> for $name {
                fn from(layer: candle_nn::$name) -> Self {
                    Self::new(layer.weight().clone(), layer.bias().cloned(), (*layer.config()).into())
                }
            }

            $(
                #[doc = concat!("[`candle_nn::", stringify!($constructor), "`], with the right gradients.")]
                pub fn $constructor(
                    in_channels: usize,
                    out_channels: usize,
                    kernel_size: usize,
                    config: $config,
                    builder: VarBuilder,
                ) -> Result<$name> {
                    // candle would divide by a `groups` of zero.
                    $options::from(config).checked(stringify!($name))?;
                    candle_nn::$constructor(in_channels, out_channels, kernel_size, config, builder).map(Into::into)
                }
            )+
        )+

        /// If `layer` is one of candle-nn's convolutions: its forward pass on our ops, contiguous as candle's is. What
        /// only candle takes, such as integers, is left to it.
        pub(crate) fn forward_of_candle_conv(layer: &dyn Layer, x: &Tensor) -> Option<Result<Tensor>> {
            $(
                if let Some(ours) = layer.downcast_ref::<candle_nn::$name>().cloned().map($name::from)
                    && x.dtype().is_float()
                    && ours.options().check().is_ok()
                {
                    return Some(ours.forward(x).and_then(|y| reshape(&y, y.shape())));
                }
            )+
            None
        }
    };
}

from_candle! {
    Conv1d, Conv1dConfig { stride, padding, dilation, groups } => Conv1dFuncOptions, conv1d, conv1d_no_bias;
    Conv2d, Conv2dConfig { stride, padding, dilation, groups } => Conv2dFuncOptions, conv2d, conv2d_no_bias;
    ConvTranspose1d, ConvTranspose1dConfig { stride, padding, output_padding, dilation, groups }
        => ConvTranspose1dFuncOptions, conv_transpose1d, conv_transpose1d_no_bias;
    ConvTranspose2d, ConvTranspose2dConfig { stride, padding, output_padding, dilation }
        => ConvTranspose2dFuncOptions, conv_transpose2d, conv_transpose2d_no_bias;
}
