//! Atomic, durable saving, in one file or several.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::{Result, Tensor, bail};

use super::error::file_error;
use super::records::{FORMAT_VERSION, RESERVED, VERSION_KEY};
use super::shards::write_shards;
use super::write::write;

/// How to save a checkpoint.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct SaveOptions {
    /// Text to store in the file's header. Keys that start with `candle_layers.` are reserved.
    pub metadata: BTreeMap<String, String>,
    /// With this, the path is a folder, made if it is missing. It gets `model.safetensors.index.json`, and shards whose
    /// tensors take at most so many bytes; a larger tensor has a shard to itself. They replace the folder's model.
    pub max_shard_size: Option<u64>,
}

impl SaveOptions {
    /// Adds one entry to the [`metadata`](#structfield.metadata).
    #[must_use]
    pub fn metadata(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.metadata.insert(key.into(), value.into());
        self
    }

    /// Sets [`max_shard_size`](#structfield.max_shard_size).
    #[must_use]
    pub fn max_shard_size(self, bytes: u64) -> Self {
        Self { max_shard_size: Some(bytes), ..self }
    }
}

/// Saves tensors along with the crate's own records, each a name and its JSON.
pub fn save_with_records(
    tensors: &[(String, Tensor)],
    path: &Path,
    options: &SaveOptions,
    records: Vec<(&str, String)>,
) -> Result<()> {
    let saved = metadata(options, records).and_then(|metadata| match options.max_shard_size {
        Some(limit) => write_shards(tensors, path, &metadata, limit),
        None => write(tensors, path, &metadata),
    });
    saved.map_err(|cause| file_error(path, cause))
}

fn metadata(options: &SaveOptions, records: Vec<(&str, String)>) -> Result<BTreeMap<String, String>> {
    if let Some(key) = options.metadata.keys().find(|key| key.starts_with(RESERVED)) {
        bail!("the metadata key {key:?} is reserved")
    }
    let mut metadata = options.metadata.clone();
    // transformers refuses a file without it.
    metadata.entry("format".into()).or_insert("pt".into());
    if !records.is_empty() {
        metadata.insert(VERSION_KEY.into(), FORMAT_VERSION.into());
    }
    metadata.extend(records.into_iter().map(|(name, text)| (format!("{RESERVED}{name}"), text)));
    Ok(metadata)
}

/// Writes named tensors to `path`. The old file stays whole until the new one is on disk.
pub fn save(tensors: &[(String, Tensor)], path: impl AsRef<Path>, options: &SaveOptions) -> Result<()> {
    save_with_records(tensors, path.as_ref(), options, Vec::new())
}
