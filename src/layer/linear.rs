//! The fully connected layer.

use std::sync::Arc;

use candle_core::{DType, Device, Module, ModuleT, Result, Shape, Tensor};

use super::embedding::Embedding;
use super::outline::{Dims, Fitted, Outline, expect_features};
use super::parameter::{float_weight, format_note, matrix, parameter};
use crate::activation::Dropout;
use crate::backend::{QuantizedWeight, Weight};
use crate::config::{Setting, options, require};
use crate::init::{Init, fill_like_linear};
use crate::ops::{Update, check_linear, linear_by, updated_linear};
use crate::random::Generator;
use crate::tensor::parameters;
use crate::tree::{Field, FieldKind, Layer, Mode, Visitor, VisitorMut, display_as_layer, join, stored_mode};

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
    weight: Weight,
    bias: Option<Tensor>,
    init: Option<Init>,
    bias_init: Option<Init>,
    pub(crate) lora: Lora,
    mode: Mode,
}

/// What [`lora`](crate::lora) has done to a layer.
#[derive(Clone, Debug, Default)]
pub(crate) enum Lora {
    #[default]
    None,
    Active(Box<Adapter>),
    /// The weight holds the update, and the adapter is outside the tree.
    Merged(Box<Adapter>),
}

/// A low-rank update, whose layers have PEFT's names in the tree.
#[derive(Clone, Debug)]
pub(crate) struct Adapter {
    pub dropout: Option<Dropout>,
    pub down: Linear,
    pub up: Linear,
    pub scale: f64,
    pub origin: Arc<AdapterOrigin>,
    /// The record of the weight watches this.
    pub alive: Arc<()>,
}

/// What saving a model's adapters needs beside their weights.
#[derive(Debug)]
pub(crate) struct AdapterOrigin {
    /// PEFT's config.
    pub config: serde_json::Value,
    /// The paths of the adapted layers.
    pub targets: Vec<String>,
    /// The model's other tensors that are saved with them.
    pub extra_tensors: Vec<String>,
    /// Those of them that are copies, from the `modules_to_save`.
    pub copied_tensors: Vec<String>,
}

crate::impl_layer!(Adapter { dropout as "lora_dropout", down as "lora_A", up as "lora_B" });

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
        parameters::register(std::iter::once(weight.tensor()).chain(&bias));
        Self { weight, bias, init: None, bias_init: None, lora: Lora::None, mode: Mode::default() }
    }

    /// The weight. It has no part of a [LoRA](crate::lora) adapter that isn't merged, so
    /// [`linear_cross_entropy`](crate::loss::linear_cross_entropy) refuses it then. Of a [quantised](crate::quant) layer
    /// it is the packed codes, which are integers.
    pub fn weight(&self) -> &Tensor {
        self.weight.tensor()
    }

    /// The whole weight, if it is [quantised](crate::quant).
    pub fn quantized_weight(&self) -> Option<&QuantizedWeight> {
        self.weight.quantized()
    }

    pub(crate) fn stored_weight(&self) -> &Weight {
        &self.weight
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    /// The options that build a layer like this one.
    pub fn options(&self) -> LinearOptions {
        let (out_features, in_features) = Shape::from(self.weight.dims()).dims2().unwrap_or_default();
        let init = self.init.clone();
        let bias_init = self.bias_init.clone();
        LinearOptions { in_features, out_features, bias: self.bias.is_some(), init, bias_init }
    }

    /// The forward pass, with a [LoRA](crate::lora) adapter's dropout in this mode. candle's `ModuleT` would drop the
    /// flag.
    pub fn forward_t(&self, x: &Tensor, training: bool) -> Result<Tensor> {
        let Some(Adapter { dropout, down, up, scale, .. }) = self.active_adapter() else {
            return linear_by(x, &self.weight, self.bias());
        };
        // Check first, so that a call that fails doesn't advance the dropout's random stream.
        check_linear("linear", x, &self.weight, self.bias())?;
        let dropped = dropout.as_ref().map(|dropout| dropout.forward_t(x, training)).transpose()?;
        let input = dropped.as_ref().unwrap_or(x);
        let update = Update { input, down: down.weight(), up: up.weight(), scale: *scale };
        updated_linear(x, &self.weight, self.bias(), update)
    }

    pub(crate) fn active_adapter(&self) -> Option<&Adapter> {
        if let Lora::Active(adapter) = &self.lora { Some(adapter) } else { None }
    }

    /// `path` is the layer's, for errors.
    pub(crate) fn set_lora(&mut self, path: &str, lora: Lora) -> Result<()> {
        if let Weight::Float(weight) = &mut self.weight
            && matches!(lora, Lora::Active(_)) != matches!(self.lora, Lora::Active(_))
            && !weight.track_op()
        {
            // A view of its own, since a clone of the layer holds the same tensor and has no part in this.
            let own = weight.broadcast_as(weight.shape())?;
            parameters::record_replacement(&join(path, "weight"), weight, &own);
            *weight = own;
        }
        self.lora = lora;
        self.declare_adapter();
        Ok(())
    }

    /// So that an op which is given the weight alone can refuse it.
    fn declare_adapter(&self) {
        if let Some(adapter) = self.active_adapter() {
            parameters::set_adapter(self.weight(), &adapter.alive);
        }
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
        self.lora = other.lora.clone();
        self.mode = other.mode;
    }

    pub(crate) fn set_weight(&mut self, weight: Weight) {
        self.weight = weight;
        self.declare_adapter();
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
        self.weight.visit_field("weight", FieldKind::Parameter, visitor);
        self.bias.visit_field("bias", FieldKind::Parameter, visitor);
        if let Some(adapter) = self.active_adapter() {
            adapter.visit(visitor);
        }
    }

    fn visit_mut(&mut self, visitor: VisitorMut) -> Result<()> {
        self.weight.visit_field_mut("weight", FieldKind::Parameter, visitor)?;
        self.bias.visit_field_mut("bias", FieldKind::Parameter, visitor)?;
        // The weight may be a new one.
        self.declare_adapter();
        if let Lora::Active(adapter) = &mut self.lora { adapter.visit_mut(visitor) } else { Ok(()) }
    }

    fn named_children_mut(&mut self) -> Vec<(String, &mut dyn Layer)> {
        if let Lora::Active(adapter) = &mut self.lora { adapter.named_children_mut() } else { Vec::new() }
    }

    fn unshare_hidden(&mut self) -> Result<()> {
        if let Lora::Merged(adapter) = &mut self.lora {
            *adapter = adapter.deep_clone()?;
        }
        Ok(())
    }

    fn own_settings(&self) -> String {
        let LinearOptions { in_features, out_features, bias, .. } = self.options();
        format!("in_features={in_features}, out_features={out_features}, bias={bias}{}", format_note(&self.weight))
    }

    fn reset_own(&mut self, generator: &mut Generator) -> Result<()> {
        let weight = float_weight(&self.weight)?;
        fill_like_linear((weight, self.init.as_ref()), (self.bias.as_ref(), self.bias_init.as_ref()), generator)
    }
}

display_as_layer!(Linear);
