//! A model's folder, as `transformers` reads and writes it.

use std::fs;
use std::path::Path;

use anyhow::{Context, Error, Result, ensure};
use candle_core::{DType, Device};
use candle_layers::{Generator, Init, Layer, SaveOptions, checkpoint};
use candle_nn::VarMap;
use serde_json::Value;
use tokenizers::Tokenizer;

use crate::common::read_text;
use crate::llama::Llama;

/// Those that a tuned model takes over as they are, where the original has them.
const COPIED_FILES: [&str; 5] = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
];

pub struct Folder<'a> {
    path: &'a Path,
    config: Value,
    pub tokenizer: Tokenizer,
}

impl<'a> Folder<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        let config = serde_json::from_str(&read_text(&path.join("config.json"))?).context("config.json")?;
        let mut tokenizer: Tokenizer =
            read_text(&path.join("tokenizer.json"))?.parse().map_err(Error::msg).context("tokenizer.json")?;
        // A saved limit would cut the text short.
        tokenizer.with_padding(None).with_truncation(None).map_err(Error::msg)?;
        Ok(Self { path, config, tokenizer })
    }

    pub fn load_model(&self, dtype: DType, device: &Device) -> Result<Llama> {
        let config = serde_json::from_value(self.config.clone()).context("config.json")?;
        let mut generator = Generator::new(0);
        let mut model = Llama::new(&config, Init::Zeros.var_builder(&VarMap::new(), dtype, device, &mut generator))?;
        model.load(self.path)?;
        Ok(model)
    }

    /// Fills the folder `out` like this one, but with the weights of `model`, which are in `dtype`.
    pub fn save_like(&self, model: &Llama, dtype: DType, out: &Path) -> Result<()> {
        for (name, weight) in model.named_parameters() {
            let sum = weight.detach().to_dtype(DType::F32)?.sum_all()?.to_scalar::<f32>()?;
            ensure!(sum.is_finite(), "{name} is not finite, so nothing was saved; try a lower --lr");
        }
        // Each tensor once: `transformers` ties the head again from the config.
        checkpoint::save(&model.named_parameters(), out.join("model.safetensors"), &SaveOptions::default())?;
        let mut config = self.config.clone();
        for key in ["torch_dtype", "dtype"] {
            if let Some(name) = config.get_mut(key) {
                *name = dtype.as_str().replace('f', "float").into();
            }
        }
        fs::write(out.join("config.json"), serde_json::to_string_pretty(&config)?)?;
        for name in COPIED_FILES {
            // Read whole first, because the two folders may be one.
            if let Ok(bytes) = fs::read(self.path.join(name)) {
                fs::write(out.join(name), bytes)?;
            }
        }
        Ok(())
    }
}
