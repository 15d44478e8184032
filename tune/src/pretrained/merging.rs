//! Merges adapters into a model, to save it as floats or quantised.

use std::cmp::max_by_key;
use std::path::Path;

use anyhow::Result;
use candle_core::{DType, Device, bail};
use candle_layers::quant::{self, QuantizeOptions};
use candle_layers::{Embedding, Generator, Layer, Linear, lora};

use super::Pretrained;
use super::rounding::round;
use crate::memory::Weights;
use crate::model::{LanguageModel, has_adapter};

/// A model to be made from a base as that is stored.
#[derive(Clone, Copy)]
pub struct Merge<'a> {
    pub base: &'a Pretrained,
    /// That of the result's floats.
    pub dtype: DType,
    /// With none, the result is all floats.
    pub quantize: Option<QuantizeOptions>,
    /// Whether a base of floats is quantised as it loads, as it is for training, and not after the merge.
    pub quantizes_first: bool,
}

impl Merge<'_> {
    /// Whether the model has the wanted codes as soon as it is loaded.
    fn keeps_codes(&self) -> bool {
        self.quantize.is_some() && (self.quantizes_first || self.base.mlx_options() == self.quantize)
    }

    /// The most that it holds.
    pub fn bytes(&self) -> Result<f64> {
        let stored_dtype = self.base.stored_dtype()?;
        if self.keeps_codes() {
            return Ok(self.base.weights(self.quantize)?.bytes(stored_dtype));
        }
        let floats = Weights::of_floats(&self.base.config);
        let packed_bytes = self.quantize.map_or(0.0, |options| floats.quantized(options).packed_bytes);
        let widest = max_by_key(stored_dtype, self.dtype, DType::size_in_bytes);
        Ok(Weights { packed_bytes, ..floats }.bytes(widest))
    }

    /// The model on the CPU, ready to be saved.
    pub fn run(&self, adapter: Option<&Path>) -> Result<LanguageModel> {
        let base = self.base;
        let mut model =
            base.load(base.stored_dtype()?, self.quantize.filter(|_| self.quantizes_first), &Device::Cpu)?;
        if base.is_quantized() && !self.keeps_codes() {
            model.to_dtype(self.dtype)?;
            quant::dequantize(&mut model)?;
            // Values that were codes lie at only a few places between any new codes. Quantised after the merge, they
            // would all round back.
            self.quantize_if_wanted(&mut model)?;
        }
        let Some(adapter) = adapter else { return Ok(model) };
        base.load_adapter(&mut model, adapter)?;
        model.check_can_merge()?;
        let mut generator = Generator::new(0);
        model.apply(&mut |path, layer| {
            if let Some(linear) = layer.downcast_mut::<Linear>().filter(|linear| has_adapter(*linear)) {
                *linear = self.merged_linear(path, linear, &mut generator)?;
            }
            if let Some(table) = layer.downcast_mut::<Embedding>().filter(|table| has_adapter(*table)) {
                *table = self.merged_embedding(path, table)?;
            }
            Ok(())
        })?;
        if !base.is_quantized() && !self.quantizes_first {
            self.quantize_if_wanted(&mut model)?;
        }
        Ok(model)
    }

    fn quantize_if_wanted(&self, model: &mut LanguageModel) -> candle_core::Result<()> {
        self.quantize.map_or(Ok(()), |options| quant::quantize(model, &options))
    }

    /// Only this layer is widened, so that merging takes little more memory than its result.
    fn widened_and_merged<L: Layer + Clone>(&self, layer: &L) -> candle_core::Result<L> {
        let mut wide = layer.deep_clone()?;
        wide.to_dtype(if self.dtype == DType::F64 { self.dtype } else { DType::F32 })?;
        lora::merge(&mut wide)?;
        Ok(wide)
    }

    fn merged_embedding(&self, path: &str, table: &Embedding) -> candle_core::Result<Embedding> {
        if table.quantized_weight().is_some() {
            bail!("the adapter of {path} can't be merged into quantised codes; merge without --quantize")
        }
        let wide = self.widened_and_merged(table)?;
        Ok(Embedding::new(round(path, wide.weight(), self.dtype)?, table.hidden_size()))
    }

    fn merged_linear(&self, path: &str, linear: &Linear, generator: &mut Generator) -> candle_core::Result<Linear> {
        let wide = self.widened_and_merged(linear)?;
        let bias = linear.bias().cloned();
        Ok(match linear.quantized_weight() {
            Some(codes) => Linear::quantized(codes.requantize(wide.weight(), generator)?, bias),
            None => Linear::new(round(path, wide.weight(), self.dtype)?, bias),
        })
    }
}
