//! Reads a checkpoint without a model.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::{DType, Device, Result, Shape, Tensor};

use super::folder::open_saved;
use super::source::Source;
use crate::tensor::upload;

/// Reads every tensor of a file, a shard index, or a folder that holds either.
pub fn read(path: impl AsRef<Path>, device: &Device) -> Result<BTreeMap<String, Tensor>> {
    let source = Source::open(path.as_ref())?;
    source.entries.iter().map(|(name, entry)| Ok((name.clone(), upload(&entry.read()?, device)?))).collect()
}

/// The dtype and the shape that [`read`] would give each tensor. It reads only headers.
pub fn describe(path: impl AsRef<Path>) -> Result<BTreeMap<String, (DType, Shape)>> {
    let source = Source::open(path.as_ref())?;
    source.entries.iter().map(|(name, entry)| Ok((name.clone(), (entry.dtype()?, entry.dims().into())))).collect()
}

/// Reads a checkpoint's metadata, less the crate's own records, and none of its tensors.
pub fn metadata(path: impl AsRef<Path>) -> Result<BTreeMap<String, String>> {
    Ok(Source::open(path.as_ref())?.user_metadata())
}

/// Reads any file, such as one of [`SaveOptions::files`](super::SaveOptions#structfield.files). Unlike `std::fs::read`,
/// it finds the one that belongs to the tensors even after a save was killed.
pub fn read_bytes(path: impl AsRef<Path>) -> Result<Vec<u8>> {
    open_saved(path.as_ref(), |path| std::fs::read(path))
}
