//! A model's folder, as `transformers` reads and writes it.

use std::path::Path;

use anyhow::{Context, Error, Result, ensure};
use candle_core::{DType, Tensor};
use candle_layers::optim::Accumulator;
use candle_layers::{Layer, SaveOptions, checkpoint};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokenizers::Tokenizer;

use crate::common::read_text;

/// Those that a tuned model takes over as they are, where the original has them.
const COPIED_FILES: [&str; 4] = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.txt"];

pub struct Folder<'a> {
    pub path: &'a Path,
    pub config: Value,
    pub tokenizer: Tokenizer,
}

impl<'a> Folder<'a> {
    /// Refuses a model of another `model_type`.
    pub fn open(path: &'a Path, model_type: &str) -> Result<Self> {
        ensure!(path.is_dir(), "{} is not a folder; `hf download NAME --local-dir FOLDER` makes one", path.display());
        let config: serde_json::Map<_, _> =
            serde_json::from_str(&read_text(&path.join("config.json"))?).context("config.json")?;
        let found = config.get("model_type").unwrap_or(&Value::Null);
        ensure!(
            found == model_type,
            "config.json has the model_type {found}, and this example runs only {model_type:?}"
        );
        let mut tokenizer: Tokenizer =
            read_text(&path.join("tokenizer.json"))?.parse().map_err(Error::msg).context("tokenizer.json")?;
        // A saved limit would cut the text short.
        tokenizer.with_padding(None).with_truncation(None).map_err(Error::msg)?;
        Ok(Self { path, config: config.into(), tokenizer })
    }

    pub fn read_config<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_value(self.config.clone()).context("config.json")
    }

    /// Fills the folder `out` like this one, but with the weights of `model`, which are in f32.
    pub fn save_like(&self, model: &dyn Layer, out: &Path) -> Result<()> {
        check_finite(model)?;
        let mut config = self.config.clone();
        for key in ["torch_dtype", "dtype"] {
            if let Some(name) = config.get_mut(key) {
                *name = "float32".into();
            }
        }
        let mut options = SaveOptions::default().file("config.json", serde_json::to_vec_pretty(&config)?);
        for name in COPIED_FILES {
            if let Ok(bytes) = checkpoint::read_bytes(self.path.join(name)) {
                options = options.file(name, bytes);
            }
        }
        Ok(checkpoint::save(&model.named_parameters(), out.join("model.safetensors"), &options)?)
    }
}

/// Refuses a model whose training has diverged.
fn check_finite(model: &dyn Layer) -> Result<()> {
    for (name, weight) in model.named_parameters().iter().filter(|(_, weight)| weight.is_variable()) {
        let sum = weight.detach().to_dtype(DType::F32)?.sum_all()?.to_scalar::<f32>()?;
        ensure!(sum.is_finite(), "{name} is not finite, so nothing was saved; try a lower --lr");
    }
    Ok(())
}

/// Writes what a check against PyTorch needs of one step: some named tensors, and the gradients.
pub fn save_step(
    path: &Path,
    named: &[(&str, &Tensor)],
    model: &dyn Layer,
    gradients: &Accumulator,
) -> candle_core::Result<()> {
    let mut tensors = Vec::from_iter(named.iter().map(|&(name, tensor)| (name.to_owned(), tensor.clone())));
    for (name, _) in model.named_parameters() {
        if let Some(gradient) = gradients.get(&name) {
            tensors.push((name, gradient.clone()));
        }
    }
    checkpoint::save(&tensors, path, &SaveOptions::default())
}
