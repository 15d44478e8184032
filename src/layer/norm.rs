//! LayerNorm and RMSNorm. They stand in for candle-nn's, which cut the graph without an error.

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{LayerNormConfig, VarBuilder};

use super::outline::{Dims, Fitted, Outline, expect_features};
use super::parameter::parameter;
use crate::config::{Options, options, require};
use crate::init::Init;
use crate::ops::Normalisation;
use crate::random::Generator;
use crate::tensor::parameters;
use crate::tensor::saturating_product;
use crate::tree::{Field, FieldKind, Layer, Mode, Visitor, VisitorMut, display_as_layer, stored_mode};

options! {
    /// The options of a [`LayerNorm`].
    LayerNormOptions(
        /// The trailing dimensions to normalise over.
        normalized_shape: Vec<usize>,
    ) {
        /// What is added to the variance.
        eps: f64 = 1e-5,
        /// Whether there are learnt parameters.
        elementwise_affine: bool = true,
        /// Whether those include a bias.
        bias: bool = true,
    }
    check {
        require!(!normalized_shape.is_empty(), normalized_shape, "at least one dimension");
        require!(eps >= 0.0, eps, "at least 0");
    }
}

options! {
    /// The options of an [`RMSNorm`].
    RMSNormOptions(
        /// The trailing dimensions to normalise over.
        normalized_shape: Vec<usize>,
    ) {
        /// What is added to the mean square. With none, the machine epsilon of f32, or of f64 for f64 inputs.
        eps: Option<f64> as f64 = None,
        /// Whether there is a learnt weight.
        elementwise_affine: bool = true,
    }
    check {
        require!(!normalized_shape.is_empty(), normalized_shape, "at least one dimension");
        require!(eps.is_none_or(|eps| eps >= 0.0), eps, "at least 0");
    }
}

impl Outline for LayerNormOptions {
    fn stored_elements(&self) -> usize {
        let tensors = if self.elementwise_affine { 1 + usize::from(self.bias) } else { 0 };
        saturating_product(self.normalized_shape.iter().copied()).saturating_mul(tensors)
    }

    fn output_dims(&self, dims: Dims) -> Fitted<Dims> {
        normalised_dims(dims, &self.normalized_shape)
    }
}

impl Outline for RMSNormOptions {
    fn stored_elements(&self) -> usize {
        if self.elementwise_affine { saturating_product(self.normalized_shape.iter().copied()) } else { 0 }
    }

    fn output_dims(&self, dims: Dims) -> Fitted<Dims> {
        normalised_dims(dims, &self.normalized_shape)
    }
}

fn normalised_dims(mut dims: Dims, normalized_shape: &[usize]) -> Fitted<Dims> {
    if let Some(&features) = normalized_shape.last() {
        expect_features(&mut dims, "the last size of normalized_shape", features)?;
    }
    Ok(dims)
}

fn constant(init: Init, shape: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
    parameter(&init, shape, dtype, device, &mut Generator::new(0))
}

/// A norm's weight. candle-nn's norms always return a weight, so a norm without a learnt one holds a scalar 1.
#[derive(Clone, Debug)]
struct Weight {
    tensor: Tensor,
    learnt: bool,
}

impl Weight {
    fn new(learnt: bool, shape: &[usize], dtype: DType, device: &Device) -> Result<Self> {
        let tensor = if learnt {
            constant(Init::Ones, shape, dtype, device)?
        } else {
            constant(Init::Ones, &[], dtype, device)?.detach()
        };
        Ok(Self { tensor, learnt })
    }

    fn learnt(&self) -> Option<&Tensor> {
        self.learnt.then_some(&self.tensor)
    }
}

impl Field for Weight {
    fn visit_field<'a>(&'a self, name: &str, kind: FieldKind, visitor: Visitor<'_, 'a>) {
        if let Some(tensor) = self.learnt() {
            tensor.visit_field(name, kind, visitor);
        }
    }

    fn visit_field_mut(&mut self, name: &str, kind: FieldKind, visitor: VisitorMut) -> Result<()> {
        if self.learnt { self.tensor.visit_field_mut(name, kind, visitor) } else { Ok(()) }
    }
}

impl LayerNormOptions {
    /// A new layer, with a weight of ones and a bias of zeros.
    pub fn build(&self, dtype: DType, device: &Device) -> Result<LayerNorm> {
        let options = self.clone().checked("LayerNorm")?;
        let weight = Weight::new(self.elementwise_affine, &self.normalized_shape, dtype, device)?;
        let has_bias = weight.learnt && self.bias;
        let bias = if has_bias { Some(constant(Init::Zeros, &self.normalized_shape, dtype, device)?) } else { None };
        Ok(LayerNorm { options, weight, bias, remove_mean: true, mode: Mode::default() })
    }
}

impl RMSNormOptions {
    /// A new layer, with a weight of ones.
    pub fn build(&self, dtype: DType, device: &Device) -> Result<RMSNorm> {
        let options = self.clone().checked("RMSNorm")?;
        let weight = Weight::new(self.elementwise_affine, &self.normalized_shape, dtype, device)?;
        Ok(RMSNorm { options, weight, mode: Mode::default() })
    }
}

/// `(x − mean) / √(variance + eps) · weight + bias`, over the trailing dimensions.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    options: LayerNormOptions,
    weight: Weight,
    bias: Option<Tensor>,
    remove_mean: bool,
    mode: Mode,
}

impl LayerNorm {
    /// A layer around these tensors, whose shape is the one normalised over.
    pub fn new(weight: Tensor, bias: Tensor, eps: f64) -> Self {
        candle_nn::LayerNorm::new(weight, bias, eps).into()
    }

    /// A layer with a weight alone.
    pub fn new_no_bias(weight: Tensor, eps: f64) -> Self {
        candle_nn::LayerNorm::new_no_bias(weight, eps).into()
    }

    /// The options.
    pub fn options(&self) -> &LayerNormOptions {
        &self.options
    }

    /// The weight, or a scalar 1 without `elementwise_affine`.
    pub fn weight(&self) -> &Tensor {
        &self.weight.tensor
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    /// What is added to the variance.
    pub fn eps(&self) -> f64 {
        self.options.eps
    }

    /// False only if it was so in the candle-nn layer or config that this one came from.
    pub fn remove_mean(&self) -> bool {
        self.remove_mean
    }
}

/// Shares the tensors.
impl From<candle_nn::LayerNorm> for LayerNorm {
    fn from(layer: candle_nn::LayerNorm) -> Self {
        let weight = layer.weight().clone();
        let bias = layer.bias().cloned();
        parameters::register(std::iter::once(&weight).chain(&bias));
        let options = LayerNormOptions::new(weight.dims().into()).eps(layer.eps()).bias(bias.is_some());
        Self {
            options,
            weight: Weight { tensor: weight, learnt: true },
            bias,
            remove_mean: layer.remove_mean(),
            mode: Mode::default(),
        }
    }
}

/// [`candle_nn::layer_norm()`], with a gradient.
pub fn layer_norm(size: usize, config: impl Into<LayerNormConfig>, builder: VarBuilder) -> Result<LayerNorm> {
    candle_nn::layer_norm(size, config, builder).map(Into::into)
}

/// [`candle_nn::layer_norm_no_bias`], with a gradient.
pub fn layer_norm_no_bias(size: usize, eps: f64, builder: VarBuilder) -> Result<LayerNorm> {
    candle_nn::layer_norm_no_bias(size, eps, builder).map(Into::into)
}

impl Module for LayerNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let shape = &self.options.normalized_shape;
        let eps = self.options.eps;
        Normalisation {
            name: "layer_norm",
            shape,
            weight: self.weight.learnt(),
            bias: self.bias(),
            eps,
            centred: self.remove_mean,
        }
        .apply(x)
    }
}

impl Layer for LayerNorm {
    stored_mode!();
    crate::impl_layer!(@members weight: Parameter, bias: Parameter,);

    fn own_settings(&self) -> String {
        self.options.describe() + if self.remove_mean { "" } else { ", remove_mean=false" }
    }

    fn reset_own(&mut self, generator: &mut Generator) -> Result<()> {
        reset_affine(self.weight.learnt(), self.bias(), generator)
    }
}

display_as_layer!(LayerNorm);

/// Sets a norm's weight to ones and its bias to zeros.
pub(super) fn reset_affine(weight: Option<&Tensor>, bias: Option<&Tensor>, generator: &mut Generator) -> Result<()> {
    weight.map_or(Ok(()), |weight| Init::Ones.fill(weight, generator))?;
    bias.map_or(Ok(()), |bias| Init::Zeros.fill(bias, generator))
}

/// `x / √(mean(x²) + eps) · weight`, over the trailing dimensions.
#[derive(Clone, Debug)]
pub struct RMSNorm {
    options: RMSNormOptions,
    weight: Weight,
    mode: Mode,
}

/// candle-nn's spelling of [`RMSNorm`].
pub type RmsNorm = RMSNorm;

impl RMSNorm {
    /// A layer around this weight, whose shape is the one normalised over.
    pub fn new(weight: Tensor, eps: f64) -> Self {
        parameters::register([&weight]);
        Self {
            options: RMSNormOptions::new(weight.dims().into()).eps(eps),
            weight: Weight { tensor: weight, learnt: true },
            mode: Mode::default(),
        }
    }

    /// The options.
    pub fn options(&self) -> &RMSNormOptions {
        &self.options
    }

    /// The weight, or a scalar 1 without `elementwise_affine`.
    pub fn weight(&self) -> &Tensor {
        &self.weight.tensor
    }

    /// What is added to the mean square of an input in the weight's dtype.
    pub fn eps(&self) -> f64 {
        self.eps_for(self.weight().dtype())
    }

    fn eps_for(&self, dtype: DType) -> f64 {
        self.options.eps.unwrap_or(if dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() })
    }
}

/// Shares the weight.
impl From<candle_nn::RmsNorm> for RMSNorm {
    fn from(layer: candle_nn::RmsNorm) -> Self {
        Self::new(layer.weight().clone(), layer.eps())
    }
}

/// [`candle_nn::rms_norm`], with a gradient.
pub fn rms_norm(size: usize, eps: f64, builder: VarBuilder) -> Result<RMSNorm> {
    candle_nn::rms_norm(size, eps, builder).map(Into::into)
}

impl Module for RMSNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let shape = &self.options.normalized_shape;
        let eps = self.eps_for(x.dtype());
        Normalisation { name: "rms_norm", shape, weight: self.weight.learnt(), bias: None, eps, centred: false }
            .apply(x)
    }
}

impl Layer for RMSNorm {
    stored_mode!();
    crate::impl_layer!(@members weight: Parameter,);

    fn own_settings(&self) -> String {
        self.options.describe()
    }

    fn reset_own(&mut self, generator: &mut Generator) -> Result<()> {
        reset_affine(self.weight.learnt(), None, generator)
    }
}

display_as_layer!(RMSNorm);
