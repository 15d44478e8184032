//! Safetensors files in and out.
//!
//! Models use [`Layer::save`](crate::Layer::save) and [`Layer::load`](crate::Layer::load). This module has their
//! options, and the same guarantees for plain named tensors.

mod bytes;
mod file;
mod load;
mod matching;
mod save;
mod source;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

use candle_core::{Device, Error, Result, Tensor};
pub use load::{LoadOptions, LoadReport};
pub use save::SaveOptions;
pub(crate) use save::save_with_records;
pub(crate) use source::Source;

use crate::kernel::transfer;

/// Metadata keys that start with this are the crate's own records.
const RESERVED: &str = "candle_layers.";
const VERSION_KEY: &str = "candle_layers.version";
/// The version of all those records.
const FORMAT_VERSION: &str = "1";

/// Writes named tensors to `path`. The old file stays whole until the new one is on disk.
pub fn save(tensors: &[(String, Tensor)], path: impl AsRef<Path>, options: &SaveOptions) -> Result<()> {
    save_with_records(tensors, path.as_ref(), options, Vec::new())
}

/// Reads every tensor of a file, a shard index, or a folder that holds either.
pub fn read(path: impl AsRef<Path>, device: &Device) -> Result<BTreeMap<String, Tensor>> {
    let source = Source::open(path.as_ref())?;
    source.entries.iter().map(|(name, entry)| Ok((name.clone(), transfer(&entry.read()?, device)?))).collect()
}

/// Reads a checkpoint's metadata, less the crate's own records, and none of its tensors.
pub fn metadata(path: impl AsRef<Path>) -> Result<BTreeMap<String, String>> {
    Ok(Source::open(path.as_ref())?.user_metadata())
}

/// An error about a file.
pub(crate) fn at(path: &Path, cause: impl Display) -> Error {
    Error::msg(format!("{}: {cause}", path.display()))
}

/// Reads a small text file, with or without a byte-order mark.
pub(crate) fn read_text(path: &Path, limit_mib: u64) -> Result<String> {
    let mut bytes = Vec::new();
    let read = |file| std::io::Read::read_to_end(&mut std::io::Read::take(file, (limit_mib << 20) + 1), &mut bytes);
    if std::fs::File::open(path).and_then(read).map_err(|cause| at(path, cause))? as u64 > limit_mib << 20 {
        return Err(at(path, format_args!("the file is larger than the limit of {limit_mib} MiB")));
    }
    match file::placeholder(&bytes) {
        Some(cause) => Err(at(path, cause)),
        None => Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned()),
    }
}
