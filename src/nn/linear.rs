//! The fully connected layer.

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;

use super::construction::Construction;
use super::wrapper::wraps;
use crate::layer;
use crate::ops::{add, matmul, t};

/// `x · weightᵀ + bias`. In a [`Trainable`](crate::Trainable) it adds its LoRA adapter's update.
#[derive(Clone, Debug)]
pub struct Linear {
    layer: layer::Linear,
}

wraps!(Linear, layer::Linear);

impl Linear {
    /// A layer around a weight of shape `(out_dim, in_dim)`.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        let id = weight.id();
        let mut layer = layer::Linear::new(weight, bias);
        Construction::with_current(|construction| {
            construction.linear_weights.insert(id);
            if let Some(adapted) = construction.adapted.get(&id) {
                layer.share_adapter_of(adapted);
            }
        });
        Self { layer }
    }

    /// The weight, without any adapter's update.
    pub fn weight(&self) -> &Tensor {
        self.layer.weight()
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.layer.bias()
    }
}

impl From<candle_nn::Linear> for Linear {
    fn from(layer: candle_nn::Linear) -> Self {
        Self::new(layer.weight().clone(), layer.bias().cloned())
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        // candle-nn also takes a stack of weights, and any bias that broadcasts.
        let product = match *self.weight().dims() {
            [outputs, _] if self.bias().is_none_or(|bias| bias.dims() == [outputs]) => return self.layer.forward(x),
            [_, _] => self.layer.without_bias().forward(x)?,
            _ => matmul(x, &t(self.weight())?)?,
        };
        self.bias().into_iter().try_fold(product, |product, bias| add(&product, bias))
    }
}

/// A layer around the `weight` and the `bias` of `vb`.
pub fn linear(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, true, vb)
}

/// A layer around the `weight` of `vb`.
pub fn linear_no_bias(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, false, vb)
}

/// [`linear`] if there is a `bias`, and otherwise [`linear_no_bias`].
pub fn linear_b(in_dim: usize, out_dim: usize, bias: bool, vb: VarBuilder) -> Result<Linear> {
    candle_nn::linear_b(in_dim, out_dim, bias, vb).map(Into::into)
}
