//! The fully connected layer.

use candle_core::{DType, Device, Module, Result, Shape, Tensor};

use super::adapter::{AdaptableWeight, Adapter};
use super::embedding::Embedding;
use super::outline::{Dims, Fitted, Outline, expect_features};
use super::parameter::{float_weight, format_note, matrix, parameter};
use crate::backend::{QuantizedWeight, Weight};
use crate::config::{Setting, options, require};
use crate::init::{Init, fill_like_linear};
use crate::ops::linear_by;
use crate::random::Generator;
use crate::tensor::parameters;
use crate::tree::{Field, FieldKind, Layer, Mode, Visitor, VisitorMut, display_as_layer, stored_mode};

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
        let weight = matrix(&weight_scheme, [out_features, in_features], dtype, device, generator)?;
        let bias = if bias { Some(parameter(&bias_scheme, out_features, dtype, device, generator)?) } else { None };
        Ok(Linear { init, bias_init, ..Linear::new(weight, bias) })
    }
}

impl Outline for LinearOptions {
    fn stored_elements(&self) -> usize {
        self.in_features.saturating_add(self.bias.into()).saturating_mul(self.out_features)
    }

    fn output_dims(&self, mut dims: Dims) -> Fitted<Dims> {
        expect_features(&mut dims, "in_features", self.in_features)?;
        dims.pop();
        dims.push(Some(self.out_features));
        Ok(dims)
    }
}

/// `x · weightᵀ + bias` over the last dimension.
///
/// No gradient is computed for a frozen weight or an untracked input. [`LinearOptions::build`] makes a new one.
#[derive(Clone, Debug)]
pub struct Linear {
    pub(crate) weight: AdaptableWeight,
    bias: Option<Tensor>,
    init: Option<Init>,
    bias_init: Option<Init>,
    mode: Mode,
}

impl Linear {
    /// A layer around a weight of shape `(out_features, in_features)`. The forward pass checks the shapes.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self::around(Weight::Float(weight), bias)
    }

    /// A layer around a [quantised](crate::quant) weight.
    pub fn quantized(weight: QuantizedWeight, bias: Option<Tensor>) -> Self {
        Self::around(Weight::Quantized(weight), bias)
    }

    /// A language model's head, which shares the weight of its embedding, quantised or not.
    pub fn tied_to(embedding: &Embedding) -> Self {
        Self::around(embedding.stored_weight().clone(), None)
    }

    fn around(weight: Weight, bias: Option<Tensor>) -> Self {
        let weight = AdaptableWeight::new(weight);
        parameters::register(&bias);
        Self { weight, bias, init: None, bias_init: None, mode: Mode::default() }
    }

    /// The weight. It has no part of a [LoRA](crate::lora) adapter that isn't merged, so
    /// [`linear_cross_entropy`](crate::loss::linear_cross_entropy) refuses it then. Of a [quantised](crate::quant) layer
    /// it is the packed codes, which are integers.
    pub fn weight(&self) -> &Tensor {
        self.stored_weight().tensor()
    }

    /// The whole weight, if it is [quantised](crate::quant).
    pub fn quantized_weight(&self) -> Option<&QuantizedWeight> {
        self.stored_weight().quantized()
    }

    pub(crate) fn stored_weight(&self) -> &Weight {
        self.weight.base()
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    /// The options that build a layer like this one.
    pub fn options(&self) -> LinearOptions {
        let (out_features, in_features) = Shape::from(self.stored_weight().dims()).dims2().unwrap_or_default();
        let init = self.init.clone();
        let bias_init = self.bias_init.clone();
        LinearOptions { in_features, out_features, bias: self.bias.is_some(), init, bias_init }
    }

    /// The forward pass, with a [LoRA](crate::lora) adapter's dropout in this mode. candle's `ModuleT` would drop the
    /// flag.
    pub fn forward_t(&self, x: &Tensor, training: bool) -> Result<Tensor> {
        match self.active_adapter() {
            Some(adapter) => adapter.linear(x, self.stored_weight(), self.bias(), training),
            None => linear_by(x, self.stored_weight(), self.bias()),
        }
    }

    pub(crate) fn active_adapter(&self) -> Option<&Adapter> {
        self.weight.active_adapter()
    }

    pub(crate) fn without_bias(&self) -> Self {
        Self { bias: None, ..self.clone() }
    }

    /// The layer, which a reset then draws by these schemes.
    pub(crate) fn drawn_by(self, init: Init, bias_init: Option<Init>) -> Self {
        Self { init: Some(init), bias_init, ..self }
    }

    /// Takes on the adapter and the mode of a layer that has the same weight.
    pub(crate) fn share_adapter_of(&mut self, other: &Self) {
        self.weight.share_adapter_of(&other.weight);
        self.mode = other.mode;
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
        self.forward_t(x, self.mode.is_training())
    }
}

impl Layer for Linear {
    stored_mode!();

    fn visit<'a>(&'a self, visitor: Visitor<'_, 'a>) {
        self.weight.visit_base(visitor);
        self.bias.visit_field("bias", FieldKind::Parameter, visitor);
        if let Some(adapter) = self.active_adapter() {
            adapter.visit(visitor);
        }
    }

    fn visit_mut(&mut self, visitor: VisitorMut) -> Result<()> {
        self.weight.visit_base_mut(visitor)?;
        self.bias.visit_field_mut("bias", FieldKind::Parameter, visitor)?;
        self.weight.active_adapter_mut().map_or(Ok(()), |adapter| adapter.visit_mut(visitor))
    }

    fn named_children_mut(&mut self) -> Vec<(String, &mut dyn Layer)> {
        self.weight.active_adapter_mut().map_or_else(Vec::new, Layer::named_children_mut)
    }

    fn unshare_hidden(&mut self) -> Result<()> {
        self.weight.unshare_merged()
    }

    fn own_settings(&self) -> String {
        let LinearOptions { in_features, out_features, bias, .. } = self.options();
        format!(
            "in_features={in_features}, out_features={out_features}, bias={bias}{}",
            format_note(self.stored_weight())
        )
    }

    fn reset_own(&mut self, generator: &mut Generator) -> Result<()> {
        let weight = float_weight(self.stored_weight())?;
        fill_like_linear((weight, self.init.as_ref()), (self.bias.as_ref(), self.bias_init.as_ref()), generator)
    }

    fn reset_after_children(&mut self, _: &mut Generator) -> Result<()> {
        self.active_adapter().map_or(Ok(()), |adapter| adapter.reset_magnitude(self.stored_weight()))
    }
}

display_as_layer!(Linear);
