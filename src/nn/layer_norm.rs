//! Norms over the last dimension.

use candle_core::{D, Module, Result, Tensor};
pub use candle_nn::LayerNormConfig;
use candle_nn::VarBuilder;

use super::wrapper::wraps;
use crate::layer;
use crate::ops::{Normalisation, add, mul};

/// `(x − mean) / √(variance + eps) · weight + bias`, over the last dimension.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    layer: layer::LayerNorm,
}

wraps!(LayerNorm, layer::LayerNorm);

impl LayerNorm {
    /// A layer around these tensors.
    pub fn new(weight: Tensor, bias: Tensor, eps: f64) -> Self {
        candle_nn::LayerNorm::new(weight, bias, eps).into()
    }

    /// A layer with a weight alone.
    pub fn new_no_bias(weight: Tensor, eps: f64) -> Self {
        candle_nn::LayerNorm::new_no_bias(weight, eps).into()
    }

    /// A layer with a weight alone, which doesn't subtract the mean.
    pub fn rms_norm(weight: Tensor, eps: f64) -> Self {
        candle_nn::LayerNorm::rms_norm(weight, eps).into()
    }

    /// The weight.
    pub fn weight(&self) -> &Tensor {
        self.layer.weight()
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.layer.bias()
    }

    /// What is added to the variance.
    pub fn eps(&self) -> f64 {
        self.layer.eps()
    }

    /// Whether the mean is subtracted.
    pub fn remove_mean(&self) -> bool {
        self.layer.remove_mean()
    }
}

impl From<candle_nn::LayerNorm> for LayerNorm {
    fn from(layer: candle_nn::LayerNorm) -> Self {
        Self { layer: layer.into() }
    }
}

impl Module for LayerNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        normalise(x, self.weight(), self.bias(), self.eps(), self.remove_mean())
    }
}

/// A layer around the `weight` of `vb`, and its `bias` if the config is `affine`. They may be `gamma` and `beta`.
pub fn layer_norm<C: Into<LayerNormConfig>>(size: usize, config: C, vb: VarBuilder) -> Result<LayerNorm> {
    candle_nn::layer_norm(size, config, vb).map(Into::into)
}

/// A layer around the `weight` of `vb`.
pub fn layer_norm_no_bias(size: usize, eps: f64, vb: VarBuilder) -> Result<LayerNorm> {
    candle_nn::layer_norm_no_bias(size, eps, vb).map(Into::into)
}

/// `x / √(mean(x²) + eps) · weight`, over the last dimension.
#[derive(Clone, Debug)]
pub struct RmsNorm {
    layer: layer::RMSNorm,
}

wraps!(RmsNorm, layer::RMSNorm);

impl RmsNorm {
    /// A layer around this weight.
    pub fn new(weight: Tensor, eps: f64) -> Self {
        Self { layer: layer::RMSNorm::new(weight, eps) }
    }

    /// The same function as a [`LayerNorm`].
    pub fn into_inner(self) -> LayerNorm {
        LayerNorm::rms_norm(self.weight().clone(), self.eps())
    }

    /// The weight.
    pub fn weight(&self) -> &Tensor {
        self.layer.weight()
    }

    /// What is added to the mean square.
    pub fn eps(&self) -> f64 {
        self.layer.eps()
    }

    /// The forward pass, which here has a gradient under either name.
    pub fn forward_diff(&self, xs: &Tensor) -> Result<Tensor> {
        self.forward(xs)
    }
}

impl Module for RmsNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        normalise(x, self.weight(), None, self.eps(), false)
    }
}

/// A layer around the `weight` of `vb`.
pub fn rms_norm(size: usize, eps: f64, vb: VarBuilder) -> Result<RmsNorm> {
    Ok(RmsNorm { layer: layer::rms_norm(size, eps, vb)? })
}

/// Unlike PyTorch's, candle-nn's norms take any weight that broadcasts, and still normalise only the last dimension.
pub(super) fn normalise(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, eps: f64, centred: bool) -> Result<Tensor> {
    let name = if centred { "layer_norm" } else { "rms_norm" };
    let shape = &[x.dim(D::Minus1)?];
    if weight.dims() == shape && bias.is_none_or(|bias| bias.dims() == shape) {
        return Normalisation { name, shape, weight: Some(weight), bias, eps, centred }.apply(x);
    }
    let normalised = Normalisation { name, shape, weight: None, bias: None, eps, centred }.apply(x)?;
    bias.into_iter().try_fold(mul(&normalised, weight)?, |scaled, bias| add(&scaled, bias))
}
