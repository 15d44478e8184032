//! A model's folder, as `transformers` reads and writes it.

mod folder;
#[cfg(feature = "hub")]
mod hub;
mod merging;
mod quantization;
mod rounding;
mod weights;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use candle_layers::quant::QuantizeOptions;
use serde_json::{Map, Value};

pub use folder::{Folder, read_text};
pub use merging::Merge;
use quantization::Quantization;

use crate::model::Config;

pub const CONFIG: &str = "config.json";
pub const WEIGHTS: &str = "model.safetensors";
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const TEMPLATE: &str = "chat_template.jinja";
/// A tuned model takes these over, where the original has them.
pub const TOKENIZER_FILES: [&str; 9] = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    TEMPLATE,
];

/// A model whose weights have not been read yet.
pub struct Pretrained {
    pub folder: Folder,
    pub config: Arc<Config>,
    config_json: Map<String, Value>,
    quantization: Quantization,
    /// A file that stands in for the folder's own chat template.
    template: Option<PathBuf>,
}

impl Pretrained {
    /// `model` is a folder, or a name on the hub.
    pub fn open(model: &Path, template: Option<PathBuf>) -> Result<Self> {
        let folder = Folder::open(model)?;
        ensure!(
            folder.has(CONFIG) || !folder.has(ADAPTER_CONFIG),
            "{} holds only an adapter; give its base model first, and this as --adapter",
            model.display()
        );
        ensure!(folder.has(CONFIG), "{} has no {CONFIG}", model.display());
        let config_json = folder.json(CONFIG)?;
        let config_path = || model.join(CONFIG).display().to_string();
        let config = Config::read(&config_json).with_context(config_path)?;
        let quantization = Quantization::read(&config_json).with_context(config_path)?;
        Ok(Self { folder, config: Arc::new(config), config_json, quantization, template })
    }

    pub fn is_quantized(&self) -> bool {
        !matches!(self.quantization, Quantization::None)
    }

    /// The settings of most of its layers, if it is in MLX's format.
    pub fn mlx_options(&self) -> Option<QuantizeOptions> {
        if let Quantization::Mlx { usual, .. } = self.quantization { Some(usual) } else { None }
    }

    pub fn config_crc32(&self) -> u32 {
        crc32fast::hash(Value::from(self.config_json.clone()).to_string().as_bytes())
    }

    /// The file of the chat template, unless that is within `tokenizer_config.json`.
    pub fn template_file(&self) -> Option<PathBuf> {
        self.template.clone().or_else(|| self.folder.has(TEMPLATE).then(|| self.folder.path().join(TEMPLATE)))
    }

    /// The contents of those of the [`TOKENIZER_FILES`] that it has.
    pub fn tokenizer_files(&self) -> Result<BTreeMap<&'static str, Vec<u8>>> {
        let mut files = BTreeMap::new();
        for name in TOKENIZER_FILES.into_iter().filter(|name| self.folder.has(name)) {
            files.insert(name, candle_layers::checkpoint::read_bytes(self.folder.path().join(name))?);
        }
        if let Some(path) = self.template_file() {
            files.insert(TEMPLATE, read_text(&path)?.into());
        }
        Ok(files)
    }
}
