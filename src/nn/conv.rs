//! Convolutions, and transposed ones.

use candle_core::{Module, Result, Tensor, bail};
use candle_nn::VarBuilder;
pub use candle_nn::{Conv1dConfig, Conv2dConfig, ConvTranspose1dConfig, ConvTranspose2dConfig};

use super::batch_norm::BatchNorm;
use super::wrapper::wraps;
use crate::layer::{self, ConvTransposeNd, ConvTransposeNdFuncOptions};
use crate::ops::{PadMode, add, contiguous, mul, pad, reshape, rsqrt, sub};

macro_rules! convolution {
    ($(#[$doc:meta])* $name:ident, $config:ident => $options:ident, $with_bias:ident, $without_bias:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name {
            layer: layer::$name,
            config: $config,
        }

        wraps!($name, layer::$name);

        impl $name {
            /// A layer around these tensors. The forward pass checks them, and the config.
            pub fn new(weight: Tensor, bias: Option<Tensor>, config: $config) -> Self {
                Self { layer: layer::$name::new(weight, bias, config.into()), config }
            }

            /// The config.
            pub fn config(&self) -> &$config {
                &self.config
            }

            /// The weight.
            pub fn weight(&self) -> &Tensor {
                self.layer.weight()
            }

            /// The bias, if there is one.
            pub fn bias(&self) -> Option<&Tensor> {
                self.layer.bias()
            }
        }

        convolution!(@builder $name, $config, $options, $with_bias, "A layer around the `weight` and `bias` of `vb`.");
        convolution!(@builder $name, $config, $options, $without_bias, "A layer around the `weight` of `vb`.");
    };
    (@builder $name:ident, $config:ident, $options:ident, $builder:ident, $doc:literal) => {
        #[doc = $doc]
        pub fn $builder(
            in_channels: usize,
            out_channels: usize,
            kernel_size: usize,
            cfg: $config,
            vb: VarBuilder,
        ) -> Result<$name> {
            // candle-nn would divide by it.
            if layer::$options::from(cfg).groups == 0 {
                bail!("{}: groups must be at least 1", stringify!($builder))
            }
            let tensors = candle_nn::$builder(in_channels, out_channels, kernel_size, cfg, vb)?;
            Ok($name::new(tensors.weight().clone(), tensors.bias().cloned(), cfg))
        }
    };
}

convolution! {
    /// A convolution along one axis. The weight has the shape `(out_channels, in_channels / groups, size)`.
    Conv1d, Conv1dConfig => Conv1dFuncOptions, conv1d, conv1d_no_bias
}

convolution! {
    /// A convolution along two axes. The weight has the shape `(out_channels, in_channels / groups, height, width)`.
    Conv2d, Conv2dConfig => Conv2dFuncOptions, conv2d, conv2d_no_bias
}

convolution! {
    /// The transpose of a [`Conv1d`]. The weight has the shape `(in_channels, out_channels / groups, size)`.
    ConvTranspose1d, ConvTranspose1dConfig => ConvTranspose1dFuncOptions, conv_transpose1d, conv_transpose1d_no_bias
}

convolution! {
    /// The transpose of a [`Conv2d`]. The weight has the shape `(in_channels, out_channels, height, width)`.
    ConvTranspose2d, ConvTranspose2dConfig => ConvTranspose2dFuncOptions, conv_transpose2d, conv_transpose2d_no_bias
}

impl Conv2d {
    /// One convolution that computes this one and then `bn` in evaluation. Its tensors are computed now, so they don't
    /// follow a later step of an optimiser.
    pub fn absorb_bn(&self, bn: &BatchNorm) -> Result<Self> {
        let Some((gain, shift)) = bn.weight_and_bias() else { bail!("absorb_bn: the norm has no weight and bias") };
        let scale = mul(gain, &rsqrt(&add(&bn.running_var().detach(), bn.eps())?)?)?;
        let weight = mul(self.weight(), &reshape(&scale, ((), 1, 1, 1))?)?;
        let mut centre = bn.running_mean().detach();
        if let Some(bias) = self.bias() {
            centre = sub(&centre, bias)?;
        }
        Ok(Self::new(weight, Some(sub(shift, &mul(&centre, &scale)?)?), self.config))
    }
}

impl Module for Conv1d {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        contiguous(&self.layer.forward(x)?)
    }
}

impl Module for Conv2d {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        contiguous(&self.layer.forward(x)?)
    }
}

impl Module for ConvTranspose1d {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        contiguous(&transposed(&self.layer, self.config.into(), x)?)
    }
}

impl Module for ConvTranspose2d {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        contiguous(&transposed(&self.layer, self.config.into(), x)?)
    }
}

/// The `options` are the layer's, and alike on all axes.
fn transposed<const D: usize>(
    layer: &ConvTransposeNd<D>,
    options: ConvTransposeNdFuncOptions<D>,
    x: &Tensor,
) -> Result<Tensor> {
    let output_padding = options.output_padding[0];
    if output_padding < options.stride[0].max(options.dilation[0]) {
        return layer.forward(x);
    }
    // PyTorch, and so our layer, refuses that much. candle doesn't.
    let whole = ConvTransposeNd::new(layer.weight().clone(), None, options.padding(0).output_padding(0)).forward(x)?;
    let before = -isize::try_from(options.padding[0])?;
    let after = before + isize::try_from(output_padding)?;
    let y = pad(&whole, &[before, after].repeat(D), PadMode::Constant(0.0))?;
    let Some(bias) = layer.bias() else { return Ok(y) };
    add(&y, &reshape(bias, [bias.dims(), &[1; D]].concat())?)
}
