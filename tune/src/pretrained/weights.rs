//! Loads a model's weights, and saves tuned ones in the same form.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};
use candle_layers::functional::{abs, max_all, to_dtype};
use candle_layers::{Layer, Linear, LoadOptions, SaveOptions, build_and_load, checkpoint, lora};

use super::rounding::round;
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

    pub fn load_adapter(&self, model: &mut LanguageModel, folder: &Path) -> Result<()> {
        lora::load(model, folder).with_context(|| format!("--adapter can't be put on {}", self.folder.name()))
    }

    /// The model on the CPU with these adapters merged in, ready to be saved in `dtype`.
    pub fn merged(&self, adapter: &Path, dtype: DType) -> Result<LanguageModel> {
        let mut model = self.load(self.stored_dtype()?, &Device::Cpu)?;
        self.load_adapter(&mut model, adapter)?;
        model.check_can_merge()?;
        // One layer at a time is widened, so that this takes little more memory than the base.
        model.apply(&mut |path, layer| {
            if let Some(linear) = layer.downcast_mut::<Linear>().filter(|linear| !linear.children().is_empty()) {
                let mut wide = linear.deep_clone()?;
                wide.to_dtype(if dtype == DType::F64 { dtype } else { DType::F32 })?;
                lora::merge(&mut wide)?;
                *linear = Linear::new(round(path, wide.weight(), dtype)?, linear.bias().cloned());
            }
            Ok(())
        })?;
        Ok(model)
    }

    /// Writes this config and the weights of `model` into the folder `out`.
    pub fn save_like(&self, model: &LanguageModel, dtype: DType, out: &Path) -> Result<()> {
        let mut weights = Vec::new();
        // Each tensor once: `transformers` ties the head again from the config.
        for (name, weight) in model.named_parameters() {
            let weight = round(&name, &weight, dtype)?;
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
