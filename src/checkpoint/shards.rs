//! Saves a folder of shards. No shard replaces a file, so the old checkpoint is whole until the index changes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use candle_core::{Result, bail};
use serde_json::json;

use super::replace::{replace_with_json, staging_in, sync_folder};
use super::source::{INDEX, WEIGHTS, read_index};
use super::write::{size_in_bytes, write};
use crate::tensor::Named;

const EXTENSION: &str = ".safetensors";

pub fn write_shards(tensors: &[Named], folder: &Path, metadata: &BTreeMap<String, String>, limit: u64) -> Result<()> {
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
    let shards = split(tensors, limit);
    let names = free_names(folder, shards.len());
    let index = index(&shards, &names)?;
    let replaced = replaced_files(folder);

    let staging = staging_in(folder)?;
    for (shard, name) in shards.iter().zip(&names) {
        write(shard, &staging.path().join(name), metadata)?;
    }
    replace_with_json(&staging.path().join(INDEX), &index)?;

    let move_in = |name: &str| fs::rename(staging.path().join(name), folder.join(name));
    let publish = || -> std::io::Result<()> {
        for name in &names {
            move_in(name)?;
        }
        // The shards must be on disk before an index names them.
        sync_folder(folder)?;
        move_in(INDEX)
    };
    if let Err(error) = publish() {
        remove_all(folder, &names);
        return Err(error.into());
    }
    sync_folder(folder)?;
    // `transformers` would read this file, and not the index.
    if folder.join(WEIGHTS).symlink_metadata().is_ok() {
        fs::remove_file(folder.join(WEIGHTS))?;
    }
    remove_all(folder, &replaced);
    Ok(sync_folder(folder)?)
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

/// The shard names that `transformers` uses, with a numeric suffix if any of them is taken.
fn free_names(folder: &Path, count: usize) -> Vec<String> {
    let suffixes = std::iter::once(String::new()).chain((2..).map(|number| format!("-{number}")));
    let names = |suffix| {
        Vec::from_iter((1..=count).map(|number| format!("model-{number:05}-of-{count:05}{suffix}{EXTENSION}")))
    };
    let are_free = |names: &Vec<String>| names.iter().all(|name| folder.join(name).symlink_metadata().is_err());
    suffixes.map(names).find(are_free).expect("some are free")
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

/// The shards of the folder's index that are in the folder itself.
fn replaced_files(folder: &Path) -> Vec<String> {
    let listed: BTreeSet<String> = read_index(&folder.join(INDEX)).unwrap_or_default().into_values().collect();
    let is_own = |name: &String| {
        let is_bare = Path::new(name).file_name().is_some_and(|bare| bare == name.as_str());
        is_bare && name.ends_with(EXTENSION) && folder.join(name).symlink_metadata().is_ok()
    };
    listed.into_iter().filter(is_own).collect()
}

/// What can't be removed only takes room, and must not fail a save.
fn remove_all(folder: &Path, names: &[String]) {
    for name in names {
        let _ = fs::remove_file(folder.join(name));
    }
}
