//! Loads a model's weights, and saves tuned ones in the same form.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};
use candle_layers::functional::{abs, max_all, to_dtype};
use candle_layers::quant::{self, Format, QuantizeOptions};
use candle_layers::{Layer, LoadOptions, SaveOptions, checkpoint, lora};

use super::quantization::Quantization;
use super::rounding::round;
use super::{CONFIG, Pretrained, WEIGHTS};
use crate::memory::Weights;
use crate::model::LanguageModel;

impl Pretrained {
    /// That of the largest tensor of floats. The config's word for it is often missing or stale.
    pub fn stored_dtype(&self) -> Result<DType> {
        let mut tensors = checkpoint::describe(self.folder.with_weights()?)?;
        if self.is_quantized() {
            // bitsandbytes' scales, which lie below the weight's name, are always f32.
            tensors.retain(|name, (dtype, _)| dtype.is_float() && !name.contains(".weight."));
        }
        let largest = tensors.values().max_by_key(|(_, shape)| shape.elem_count());
        let (dtype, _) = largest.with_context(|| format!("{} has no weights", self.folder.name()))?;
        ensure!(
            dtype.is_float(),
            "{} has weights in {}, but its {CONFIG} names no quantization",
            self.folder.name(),
            dtype.as_str()
        );
        Ok(*dtype)
    }

    /// What [`load`](Self::load) would hold.
    pub fn weights(&self, quantize: Option<QuantizeOptions>) -> Result<Weights<'_>> {
        if !self.is_quantized() {
            let floats = Weights::of_floats(&self.config);
            return Ok(quantize.map_or(floats, |options| floats.quantized(options)));
        }
        let mut weights = Weights { config: &self.config, float_elements: 0.0, packed_bytes: 0.0 };
        for (name, (dtype, shape)) in checkpoint::describe(self.folder.with_weights()?)? {
            if dtype.is_float() && name.ends_with(".weight") {
                weights.float_elements += shape.elem_count() as f64;
            } else {
                weights.packed_bytes += (shape.elem_count() * dtype.size_in_bytes()) as f64;
            }
        }
        Ok(weights)
    }

    /// `quantize` is for a model that is stored as floats.
    pub fn load(&self, dtype: DType, quantize: Option<QuantizeOptions>, device: &Device) -> Result<LanguageModel> {
        let folder = self.folder.with_weights()?;
        let rules = &LoadOptions::transformers();
        let build = || LanguageModel::new(&self.config, dtype, device);
        if let Some(options) = quantize {
            return Ok(quant::build_and_quantize(folder, rules, &options, build)?.0);
        }
        let (model, _) = quant::build_and_load(folder, rules, build)?;
        self.quantization.check(&stored_formats(&model)).with_context(|| folder.join(CONFIG).display().to_string())?;
        Ok(model)
    }

    pub fn load_adapter(&self, model: &mut LanguageModel, folder: &Path) -> Result<()> {
        lora::load(model, folder).with_context(|| format!("--adapter can't be put on {}", self.folder.name()))
    }

    /// Writes this config and the weights of `model` into the folder `out`. Quantised ones stay as they are.
    pub fn save_like(&self, model: &LanguageModel, dtype: DType, out: &Path) -> Result<()> {
        let formats = stored_formats(model);
        let is_quantized =
            |name: &str| name.rsplit_once('.').is_some_and(|(layer, own)| own != "bias" && formats.contains_key(layer));
        // Each tensor once: `transformers` ties the head again from the config.
        let mut weights = model.named_parameters();
        for (name, weight) in weights.iter_mut().filter(|(name, _)| !is_quantized(name)) {
            *weight = round(name, weight, dtype)?;
            let largest = to_dtype(&max_all(&abs(weight)?)?, DType::F32)?.to_scalar::<f32>()?;
            ensure!(largest.is_finite(), "{name} is not finite in {}, so the model was not saved", dtype.as_str());
        }

        let mut config = self.config_json.clone();
        config.insert("tie_word_embeddings".into(), model.ties_head().into());
        for key in ["torch_dtype", "dtype"] {
            config.entry(key).and_modify(|name| *name = pytorch_name(dtype).into());
        }
        Quantization::write(&mut config, &formats)?;
        let options = SaveOptions::default().file(CONFIG, serde_json::to_vec_pretty(&config)?);
        Ok(checkpoint::save(&weights, out.join(WEIGHTS), &options)?)
    }
}

/// Those of the layers that a file has: a head that is tied isn't in it.
fn stored_formats(model: &LanguageModel) -> BTreeMap<String, Format> {
    let mut formats = quant::formats(model);
    if model.ties_head() {
        formats.remove("lm_head");
    }
    formats
}

fn pytorch_name(dtype: DType) -> &'static str {
    match dtype {
        DType::BF16 => "bfloat16",
        DType::F16 => "float16",
        DType::F64 => "float64",
        _ => "float32",
    }
}
