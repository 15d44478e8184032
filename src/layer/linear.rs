//! The fully connected layer.

use candle_core::{DType, Device, Module, Result, Tensor};

use super::parameter::parameter;
use crate::config::{Setting, options, require};
use crate::init::{Init, fill_like_linear};
use crate::ops::linear;
use crate::random::Generator;
use crate::tree::{Layer, Mode, display_as_layer, stored_mode};

options! {
    /// The options of a [`Linear`].
    LinearOptions(
        /// The size of the input's last dimension.
        in_features: usize,
        /// The size of the output's last dimension.
        out_features: usize,
    ) {
        /// Whether there is a bias.
        bias: bool = true,
        /// How the weight starts. With none it is PyTorch's `U(−b, b)`, where `b = 1 / √in_features`.
        init: Option<Init> as Init = None,
        /// How the bias starts. With none it is that same uniform.
        bias_init: Option<Init> as Init = None,
    }
    check { require!(bias || bias_init.is_none(), bias, "true when there is a bias_init"); }
}

impl LinearOptions {
    /// A new layer. It draws the weight and then the bias.
    pub fn build(&self, dtype: DType, device: &Device, generator: &mut Generator) -> Result<Linear> {
        self.check().map_err(|error| error.of("Linear"))?;
        let Self { in_features, out_features, bias, init, bias_init } = self.clone();
        let weight_scheme = init.clone().unwrap_or_else(Init::default_weight);
        let bias_scheme = bias_init.clone().unwrap_or_else(|| Init::default_bias(in_features));
        let weight = parameter(&weight_scheme, (out_features, in_features), dtype, device, generator)?;
        let bias = if bias { Some(parameter(&bias_scheme, out_features, dtype, device, generator)?) } else { None };
        Ok(Linear { init, bias_init, ..Linear::new(weight, bias) })
    }
}

/// `x · weightᵀ + bias` over the last dimension.
///
/// No gradient is computed for a frozen weight or an untracked input. [`LinearOptions::build`] makes a new one.
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Tensor,
    bias: Option<Tensor>,
    init: Option<Init>,
    bias_init: Option<Init>,
    mode: Mode,
}

impl Linear {
    /// A layer around a weight of shape `(out_features, in_features)`. The forward pass checks the shapes.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self { weight, bias, init: None, bias_init: None, mode: Mode::default() }
    }

    /// The weight.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    /// The options that build a layer like this one.
    pub fn options(&self) -> LinearOptions {
        let (out_features, in_features) = self.weight.dims2().unwrap_or_default();
        let init = self.init.clone();
        let bias_init = self.bias_init.clone();
        LinearOptions { in_features, out_features, bias: self.bias.is_some(), init, bias_init }
    }
}

/// Shares the tensors, so `candle_nn::linear(inputs, outputs, builder)?.into()` gives the fused layer.
impl From<candle_nn::Linear> for Linear {
    fn from(layer: candle_nn::Linear) -> Self {
        Self::new(layer.weight().clone(), layer.bias().cloned())
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        linear(x, &self.weight, self.bias.as_ref())
    }
}

impl Layer for Linear {
    stored_mode!();
    crate::impl_layer!(@members weight: Parameter, bias: Parameter,);

    fn own_settings(&self) -> String {
        let LinearOptions { in_features, out_features, bias, .. } = self.options();
        format!("in_features={in_features}, out_features={out_features}, bias={bias}")
    }

    fn reset_own(&mut self, generator: &mut Generator) -> Result<()> {
        fill_like_linear((&self.weight, self.init.as_ref()), (self.bias.as_ref(), self.bias_init.as_ref()), generator)
    }
}

display_as_layer!(Linear);
