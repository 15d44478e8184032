//! Atomic, durable saving, in one file or several.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::{Result, Tensor, bail};

use super::error::file_error;
use super::file_set::{FileSet, split};
use super::records::{FORMAT_VERSION, RESERVED, VERSION_KEY};
use super::shards::{check_can_shard, write_shards};
use super::write::{Metadata, write};
use crate::tensor::Named;

/// How to save a checkpoint.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct SaveOptions {
    /// Text to store in the file's header. Keys that start with `candle_layers.` are reserved.
    pub metadata: BTreeMap<String, String>,
    /// With this, the path is a folder, made if it is missing. It gets `model.safetensors.index.json`, and shards whose
    /// tensors take at most so many bytes; a larger tensor has a shard to itself. They replace the folder's model.
    pub max_shard_size: Option<u64>,
    /// Other files for the same folder, by name, such as a config. They and the tensors replace the old ones as one.
    pub files: BTreeMap<String, Vec<u8>>,
}

impl SaveOptions {
    /// Adds one entry to the [`metadata`](#structfield.metadata).
    #[must_use]
    pub fn metadata(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.metadata.insert(key.into(), value.into());
        self
    }

    /// Adds one of the [`files`](#structfield.files). [`read_bytes`](super::read_bytes) reads it.
    #[must_use]
    pub fn file(mut self, name: impl Into<String>, contents: impl Into<Vec<u8>>) -> Self {
        self.files.insert(name.into(), contents.into());
        self
    }

    /// Sets [`max_shard_size`](#structfield.max_shard_size).
    #[must_use]
    pub fn max_shard_size(self, bytes: u64) -> Self {
        Self { max_shard_size: Some(bytes), ..self }
    }
}

/// The crate's own records, each a name and its JSON.
pub type Records = Vec<(&'static str, String)>;

/// Saves tensors along with the crate's own records.
pub fn save_with_records(tensors: &[Named], path: &Path, options: &SaveOptions, records: Records) -> Result<()> {
    let saved = metadata(&options.metadata, records).and_then(|metadata| save_files(tensors, path, options, &metadata));
    saved.map_err(|cause| file_error(path, cause))
}

fn save_files(tensors: &[Named], path: &Path, options: &SaveOptions, metadata: &Metadata) -> Result<()> {
    let begin = |folder| -> Result<FileSet> {
        let mut set = FileSet::begin(folder)?;
        set.write_users_files(&options.files)?;
        Ok(set)
    };
    match options.max_shard_size {
        Some(limit) => {
            check_can_shard(path, limit)?;
            let mut set = begin(path)?;
            write_shards(&mut set, tensors, metadata, limit)?;
            set.commit()
        }
        None if options.files.is_empty() => FileSet::save_one(path, |file| write(file, tensors, metadata)),
        None => {
            let (folder, name) = split(path)?;
            let mut set = begin(folder)?;
            set.write(name, |file| write(file, tensors, metadata))?;
            set.commit()
        }
    }
}

/// Adds a safetensors file to `set`.
pub fn add_tensors(
    set: &mut FileSet,
    name: impl AsRef<Path>,
    tensors: &[Named],
    user_metadata: &Metadata,
    records: Records,
) -> Result<()> {
    let metadata = metadata(user_metadata, records)?;
    set.write(name, |file| write(file, tensors, &metadata))
}

fn metadata(user_metadata: &Metadata, records: Records) -> Result<Metadata> {
    if let Some(key) = user_metadata.keys().find(|key| key.starts_with(RESERVED)) {
        bail!("the metadata key {key:?} is reserved")
    }
    let mut metadata = user_metadata.clone();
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
