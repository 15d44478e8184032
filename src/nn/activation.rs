//! Activations as modules.

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;
use serde::{Deserialize, Serialize};

use super::ops::{hard_sigmoid, leaky_relu, mish, sigmoid, silu, swiglu};
use crate::activation::{ELUOptions, GELUApproximation, GELUOptions, elu, gelu, hardswish, relu, relu6, squared_relu};
use crate::ops::{self, contiguous, flatten_all, reshape};
use crate::tensor::parameters;

/// An activation, as a model's config names it. It has just candle-nn's variants, so that a `match` of them compiles.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Activation {
    /// The exact GELU.
    #[default]
    Gelu,
    /// GELU by its approximation with tanh.
    #[serde(alias = "gelu_new")]
    NewGelu,
    /// `max(x, 0)`
    Relu,
    /// `max(x, 0)²`
    Relu2,
    /// `x` clamped between 0 and 6.
    Relu6,
    /// `x · σ(x)`
    Silu,
    /// `σ(x)`
    Sigmoid,
    /// [`hard_sigmoid`]
    HardSigmoid,
    /// [`swiglu`]
    Swiglu,
    /// The same as `Silu`.
    Swish,
    /// [`mish`]
    Mish,
    /// `x · hard_sigmoid(x)`
    HardSwish,
    /// `x` if `x > 0`, and otherwise this number times `eˣ − 1`.
    Elu(f64),
    /// `x` if `x > 0`, and otherwise this number times `x`.
    LeakyRelu(f64),
    /// The same as `NewGelu`.
    #[serde(alias = "gelu_pytorch_tanh")]
    GeluPytorchTanh,
}

impl Module for Activation {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let y = match *self {
            Self::Gelu => gelu(x, GELUOptions::default()),
            Self::NewGelu | Self::GeluPytorchTanh => {
                gelu(x, GELUOptions::default().approximate(GELUApproximation::Tanh))
            }
            Self::Relu => relu(x, Default::default()),
            Self::Relu2 => squared_relu(x, Default::default()),
            Self::Relu6 => relu6(x, Default::default()),
            Self::Silu | Self::Swish => silu(x),
            Self::Sigmoid => sigmoid(x),
            Self::HardSigmoid => hard_sigmoid(x),
            Self::Swiglu => swiglu(x),
            Self::Mish => mish(x),
            Self::HardSwish => hardswish(x, Default::default()),
            Self::Elu(alpha) => elu(x, ELUOptions::default().alpha(alpha)),
            Self::LeakyRelu(negative_slope) => leaky_relu(x, negative_slope),
        };
        contiguous(&y?)
    }
}

/// `x` if `x > 0`, and otherwise `weight · x`. There is one slope, one for each channel, or one for each element.
#[derive(Clone, Debug)]
pub struct PReLU {
    weight: Tensor,
    is_scalar: bool,
}

impl PReLU {
    /// A layer around this weight.
    pub fn new(weight: Tensor, is_scalar: bool) -> Self {
        parameters::register([&weight]);
        Self { weight, is_scalar }
    }

    /// The slopes.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// Whether all channels have one slope.
    pub fn is_scalar(&self) -> bool {
        self.is_scalar
    }
}

impl Module for PReLU {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let slopes = flatten_all(&self.weight)?;
        if !self.is_scalar && x.shape() == self.weight.shape() {
            return reshape(&ops::prelu(&reshape(x, (1, x.elem_count()))?, &slopes)?, x.shape());
        }
        contiguous(&ops::prelu(x, &slopes)?)
    }
}

/// A layer around the `weight` of `vs`. With no `num_channels`, all channels have one slope.
pub fn prelu(num_channels: Option<usize>, vs: VarBuilder) -> Result<PReLU> {
    let layer = candle_nn::prelu(num_channels, vs)?;
    Ok(PReLU::new(layer.weight().clone(), layer.is_scalar()))
}
