//! Merges adapters into a model, to save it as floats or quantised.

use std::path::Path;

use anyhow::Result;
use candle_core::{DType, Device};
use candle_layers::quant::{self, QuantOptions};
use candle_layers::{Generator, Layer, Linear, lora};

use super::Pretrained;
use super::quantization::Quantization;
use super::rounding::round;
use crate::memory::Weights;
use crate::model::LanguageModel;

/// A model to be made from a base as that is stored.
#[derive(Clone, Copy)]
pub struct Merge<'a> {
    pub base: &'a Pretrained,
    /// That of the result's floats.
    pub dtype: DType,
    /// With none, the result is all floats.
    pub quantize: Option<QuantOptions>,
}

impl Merge<'_> {
    /// Whether the base has codes of the wanted size, which the updates then move.
    fn keeps_codes(&self) -> bool {
        matches!((&self.base.quantization, self.quantize), (Quantization::Mlx { usual, .. }, Some(wanted)) if usual.bits == wanted.bits)
    }

    /// The most that it holds, with adapters or without.
    pub fn bytes(&self, has_adapters: bool) -> Result<f64> {
        let base = self.base;
        let stored_dtype = base.stored_dtype()?;
        if self.keeps_codes() || !has_adapters && !base.is_quantized() {
            return Ok(base.weights(self.quantize)?.bytes(stored_dtype));
        }
        let floats = Weights::of_floats(&base.config);
        let packed_bytes = self.quantize.map_or(0.0, |options| floats.quantized(options).packed_bytes);
        let widest = if self.dtype.size_in_bytes() > stored_dtype.size_in_bytes() { self.dtype } else { stored_dtype };
        Ok(Weights { packed_bytes, ..floats }.bytes(widest))
    }

    /// The model on the CPU, ready to be saved.
    pub fn run(&self, adapter: Option<&Path>) -> Result<LanguageModel> {
        let base = self.base;
        let stored_dtype = base.stored_dtype()?;
        if adapter.is_none() && !base.is_quantized() {
            return base.load(stored_dtype, self.quantize, &Device::Cpu);
        }
        let mut model = base.load(stored_dtype, None, &Device::Cpu)?;
        if let Some(adapter) = adapter {
            base.load_adapter(&mut model, adapter)?;
            model.check_can_merge()?;
        }
        let mut generator = Generator::new(0);
        model.apply(&mut |path, layer| {
            if let Some(linear) = layer.downcast_mut::<Linear>().filter(|linear| !linear.children().is_empty()) {
                *linear = self.merged(path, linear, &mut generator)?;
            }
            Ok(())
        })?;
        if self.keeps_codes() {
            return Ok(model);
        }
        if base.is_quantized() {
            // So that the values are rounded only once.
            model.to_dtype(self.dtype)?;
            quant::dequantize(&mut model)?;
        }
        if let Some(options) = &self.quantize {
            quant::quantize(&mut model, options)?;
        }
        Ok(model)
    }

    /// Only this layer is widened, so that merging takes little more memory than its result.
    fn merged(&self, path: &str, linear: &Linear, generator: &mut Generator) -> candle_core::Result<Linear> {
        let mut wide = linear.deep_clone()?;
        wide.to_dtype(if self.dtype == DType::F64 { self.dtype } else { DType::F32 })?;
        lora::merge(&mut wide)?;
        let bias = linear.bias().cloned();
        Ok(match linear.quantized_weight().filter(|_| self.keeps_codes()) {
            Some(codes) => Linear::quantized(codes.requantize(wide.weight(), generator)?, bias),
            None => Linear::new(round(path, wide.weight(), self.dtype)?, bias),
        })
    }
}
