//! The norm over a batch.

use candle_core::{ModuleT, Result, Tensor};
pub use candle_nn::BatchNormConfig;
use candle_nn::VarBuilder;

use super::construction::Construction;
use super::wrapper::wraps;
use crate::layer;
use crate::ops::contiguous;
use crate::tree::Layer;

/// Normalises each channel: by the batch's statistics in training, and otherwise by the running ones.
#[derive(Clone, Debug)]
pub struct BatchNorm {
    layer: layer::BatchNorm,
}

wraps!(BatchNorm, layer::BatchNorm);

impl BatchNorm {
    /// A layer around these tensors, with a momentum of 0.1. A statistic that isn't a variable is copied.
    pub fn new(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: f64,
    ) -> Result<Self> {
        candle_nn::BatchNorm::new(num_features, running_mean, running_var, weight, bias, eps).map(Self::of_candle)
    }

    /// [`new`](Self::new), with neither a weight nor a bias.
    pub fn new_no_bias(num_features: usize, running_mean: Tensor, running_var: Tensor, eps: f64) -> Result<Self> {
        candle_nn::BatchNorm::new_no_bias(num_features, running_mean, running_var, eps).map(Self::of_candle)
    }

    /// [`new`](Self::new), with this momentum.
    pub fn new_with_momentum(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: f64,
        momentum: f64,
    ) -> Result<Self> {
        candle_nn::BatchNorm::new_with_momentum(num_features, running_mean, running_var, weight, bias, eps, momentum)
            .map(Self::of_candle)
    }

    /// [`new_no_bias`](Self::new_no_bias), with this momentum.
    pub fn new_no_bias_with_momentum(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        eps: f64,
        momentum: f64,
    ) -> Result<Self> {
        candle_nn::BatchNorm::new_no_bias_with_momentum(num_features, running_mean, running_var, eps, momentum)
            .map(Self::of_candle)
    }

    /// The running mean.
    pub fn running_mean(&self) -> &Tensor {
        self.layer.inner().running_mean()
    }

    /// The running variance.
    pub fn running_var(&self) -> &Tensor {
        self.layer.inner().running_var()
    }

    /// What is added to the variance.
    pub fn eps(&self) -> f64 {
        self.layer.inner().eps()
    }

    /// The weight and the bias, if the layer has them.
    pub fn weight_and_bias(&self) -> Option<(&Tensor, &Tensor)> {
        self.layer.inner().weight_and_bias()
    }

    /// The share that each batch has in the running statistics.
    pub fn momentum(&self) -> f64 {
        self.layer.inner().momentum()
    }

    /// The forward pass in training, which moves the running statistics.
    pub fn forward_train(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_t(x, true)
    }

    /// For a layer that subtracts the mean, as all do but those from a config.
    fn of_candle(inner: candle_nn::BatchNorm) -> Self {
        Self::around(layer::BatchNorm::around(inner, true))
    }

    fn around(mut layer: layer::BatchNorm) -> Self {
        Construction::with_current(|construction| layer.set_borrows_statistics(construction.borrows_statistics));
        Self { layer }
    }
}

impl ModuleT for BatchNorm {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        contiguous(&self.layer.forward_t(x, train)?)
    }
}

/// A layer around the `running_mean` and `running_var` of `vb`, and its `weight` and `bias` if the config is `affine`.
pub fn batch_norm<C: Into<BatchNormConfig>>(num_features: usize, config: C, vb: VarBuilder) -> Result<BatchNorm> {
    layer::BatchNorm::new(num_features, config, vb).map(BatchNorm::around)
}
