//! Loads a model's weights, and saves tuned ones in the same form.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};
use candle_layers::functional::{abs, max_all, to_dtype};
use candle_layers::{Layer, LoadOptions, SaveOptions, build_and_load, checkpoint};

use super::{CONFIG, Pretrained, WEIGHTS};
use crate::model::LanguageModel;

impl Pretrained {
    /// That of the largest tensor. The config's word for it is often missing or stale.
    pub fn stored_dtype(&self) -> Result<DType> {
        let tensors = checkpoint::describe(self.folder.with_weights()?)?;
        let largest = tensors.values().max_by_key(|(_, shape)| shape.elem_count());
        let (dtype, _) = largest.with_context(|| format!("{} has no weights", self.folder.name()))?;
        ensure!(dtype.is_float(), "{} has weights in {}, which is no float", self.folder.name(), dtype.as_str());
        Ok(*dtype)
    }

    pub fn load(&self, dtype: DType, device: &Device) -> Result<LanguageModel> {
        let build = || LanguageModel::new(&self.config, dtype, device);
        Ok(build_and_load(self.folder.with_weights()?, &LoadOptions::transformers(), build)?.0)
    }

    /// Writes the config and the weights of `model` into the folder `out`, in this model's stored dtype.
    pub fn save_like(&self, model: &LanguageModel, out: &Path) -> Result<()> {
        let dtype = self.stored_dtype()?;
        let mut weights = Vec::new();
        // Each tensor once: `transformers` ties the head again from the config.
        for (name, weight) in model.named_parameters() {
            let weight = to_dtype(&weight.detach(), dtype)?;
            let largest = to_dtype(&max_all(&abs(&weight)?)?, DType::F32)?.to_scalar::<f32>()?;
            ensure!(largest.is_finite(), "{name} is not finite in {}, so the model was not saved", dtype.as_str());
            weights.push((name, weight));
        }

        let mut config = self.config_json.clone();
        config.insert("tie_word_embeddings".into(), model.ties_head().into());
        for key in ["torch_dtype", "dtype"] {
            config.entry(key).and_modify(|name| *name = pytorch_name(dtype).into());
        }
        let options = SaveOptions::default().file(CONFIG, serde_json::to_vec_pretty(&config)?);
        Ok(checkpoint::save(&weights, out.join(WEIGHTS), &options)?)
    }
}

fn pytorch_name(dtype: DType) -> &'static str {
    match dtype {
        DType::BF16 => "bfloat16",
        DType::F16 => "float16",
        DType::F64 => "float64",
        _ => "float32",
    }
}
