//! [`LayerOptions`] for the layers that are built or described in a way of their own.

use candle_core::{DType, Device};

use super::config::{LayerOptions, ModelConfig, at_layer};
use super::sequential::Sequential;
use super::step::{Step, boxed};
use crate::activation::{Activation, Dropout, DropoutOptions};
use crate::config::Checked;
use crate::layer::{
    Embedding, EmbeddingOptions, LayerNorm, LayerNormOptions, Linear, LinearOptions, RMSNorm, RMSNormOptions,
    fresh_copy,
};
use crate::random::Generator;
use crate::tree::Layer;

impl LayerOptions for LinearOptions {
    fn build_step(&self, dtype: DType, device: &Device, generator: &mut Generator) -> Checked<Box<dyn Step>> {
        boxed(self.build(dtype, device, generator))
    }

    /// A config can't describe an adapter.
    fn describing(layer: &dyn Layer) -> Option<Self> {
        layer.downcast_ref::<Linear>().filter(|linear| linear.active_adapter().is_none()).map(Linear::options)
    }
}

impl LayerOptions for EmbeddingOptions {
    fn build_step(&self, dtype: DType, device: &Device, generator: &mut Generator) -> Checked<Box<dyn Step>> {
        boxed(self.build(dtype, device, generator))
    }

    fn describing(layer: &dyn Layer) -> Option<Self> {
        Some(*layer.downcast_ref::<Embedding>().filter(|table| table.weight.active_adapter().is_none())?.options())
    }
}

impl LayerOptions for LayerNormOptions {
    fn build_step(&self, dtype: DType, device: &Device, _: &mut Generator) -> Checked<Box<dyn Step>> {
        boxed(self.build(dtype, device))
    }

    /// A config can't describe candle-nn's `remove_mean: false`.
    fn describing(layer: &dyn Layer) -> Option<Self> {
        Some(layer.downcast_ref::<LayerNorm>().filter(|norm| norm.remove_mean())?.options().clone())
    }
}

impl LayerOptions for RMSNormOptions {
    fn build_step(&self, dtype: DType, device: &Device, _: &mut Generator) -> Checked<Box<dyn Step>> {
        boxed(self.build(dtype, device))
    }

    fn describing(layer: &dyn Layer) -> Option<Self> {
        Some(layer.downcast_ref::<RMSNorm>()?.options().clone())
    }
}

impl LayerOptions for DropoutOptions {
    fn build_step(&self, dtype: DType, device: &Device, generator: &mut Generator) -> Checked<Box<dyn Step>> {
        boxed(Dropout::new(*self).and_then(|layer| fresh_copy(&layer, dtype, device, generator)))
    }

    fn describing(layer: &dyn Layer) -> Option<Self> {
        Some(*layer.downcast_ref::<Dropout>()?.options())
    }
}

impl LayerOptions for Activation {
    fn build_step(&self, dtype: DType, device: &Device, generator: &mut Generator) -> Checked<Box<dyn Step>> {
        boxed(fresh_copy(self, dtype, device, generator))
    }

    fn describing(layer: &dyn Layer) -> Option<Self> {
        Self::from_layer(layer)
    }
}

impl LayerOptions for ModelConfig {
    fn build_step(&self, dtype: DType, device: &Device, generator: &mut Generator) -> Checked<Box<dyn Step>> {
        Ok(Box::new(self.build_layers(dtype, device, generator)?))
    }

    fn describing(layer: &dyn Layer) -> Option<Self> {
        Self::describing(layer.downcast_ref::<Sequential>()?)
    }
}

impl ModelConfig {
    /// For a config whose limits and shapes have been checked.
    pub(super) fn build_layers(&self, dtype: DType, device: &Device, generator: &mut Generator) -> Checked<Sequential> {
        let mut model = Sequential::new();
        for (index, layer) in self.layers.iter().enumerate() {
            model.steps.push(layer.options().build_step(dtype, device, generator).map_err(at_layer(index))?);
        }
        Ok(model)
    }
}
