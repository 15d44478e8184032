//! Saves a folder of shards. No shard replaces a file, so other programs too find the old checkpoint whole until the
//! index changes.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::{Result, bail};
use serde_json::json;

use super::file_set::FileSet;
use super::model_files::{files_of_model, free_shard_names};
use super::names::{INDEX, WEIGHTS};
use super::write::{Metadata, size_in_bytes, write};
use crate::tensor::Named;

pub fn check_can_shard(folder: &Path, limit: u64) -> Result<()> {
    if limit == 0 {
        bail!("max_shard_size must be at least 1")
    }
    let is_named_as_file =
        folder.extension().is_some_and(|extension| extension == "safetensors" || extension == "json");
    if is_named_as_file || folder.is_file() {
        bail!("shards are saved in a folder, and this is the name of a file")
    }
    if folder.join(WEIGHTS).is_dir() {
        bail!("it holds a folder named {WEIGHTS}, which would hide the shards")
    }
    Ok(())
}

/// Adds the shards and their index to `set`, in the place of the folder's model.
pub fn write_shards(set: &mut FileSet, tensors: &[Named], metadata: &Metadata, limit: u64) -> Result<()> {
    let present = set.folder().names()?;
    let shards = split(tensors, limit);
    let names = free_shard_names(&present, shards.len());
    let index = index(&shards, &names)?;

    // The metadata grows with the model, so only the first shard has all of it.
    let mut format = metadata.clone();
    format.retain(|key, _| key == "format");
    for (number, (shard, name)) in shards.iter().zip(&names).enumerate() {
        set.write(name, |file| write(file, shard, if number == 0 { metadata } else { &format }))?;
    }
    set.write_json(INDEX, &index)?;
    for name in files_of_model(set.folder())? {
        set.remove(name);
    }
    Ok(())
}

/// Splits `tensors`, in order, into at least one shard.
fn split(tensors: &[Named], limit: u64) -> Vec<&[Named]> {
    let mut shards = Vec::new();
    let mut start = 0;
    let mut filled = 0;
    for (index, (_, tensor)) in tensors.iter().enumerate() {
        let size = size_in_bytes(tensor) as u64;
        if index > start && filled + size > limit {
            shards.push(&tensors[start..index]);
            start = index;
            filled = 0;
        }
        filled += size;
    }
    shards.push(&tensors[start..]);
    shards
}

fn index(shards: &[&[Named]], names: &[String]) -> Result<serde_json::Value> {
    let mut weight_map = BTreeMap::new();
    let mut total_size = 0;
    for (shard, file) in shards.iter().zip(names) {
        for (name, tensor) in *shard {
            if weight_map.insert(name, file).is_some() {
                bail!("the name {name:?} is used twice")
            }
            total_size += size_in_bytes(tensor);
        }
    }
    Ok(json!({"metadata": {"total_size": total_size}, "weight_map": weight_map}))
}
