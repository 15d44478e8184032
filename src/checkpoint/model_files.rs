//! Which files of a folder belong to its model, and what new shards are called.

use std::collections::BTreeSet;
use std::path::Path;

use candle_core::Result;

use super::folder::Folder;
use super::names::{EXTENSION, INDEX, WEIGHTS};
use super::source::read_index;

/// The shard names that `transformers` uses, with a numeric suffix if any of them is taken.
pub fn free_shard_names(present: &BTreeSet<String>, count: usize) -> Vec<String> {
    let suffixes = std::iter::once(String::new()).chain((2..).map(|number| format!("-{number}")));
    let names = |suffix| {
        Vec::from_iter((1..=count).map(|number| format!("model-{number:05}-of-{count:05}{suffix}{EXTENSION}")))
    };
    let are_free = |names: &Vec<String>| names.iter().all(|name| !present.contains(name));
    suffixes.map(names).find(are_free).expect("some are free")
}

/// The single file, the index, and the shards in the folder itself: those of the index, and any that have lost theirs.
pub fn files_of_model(folder: &Folder) -> Result<BTreeSet<String>> {
    let listed = BTreeSet::from_iter(read_index(folder, Path::new(INDEX)).unwrap_or_default().into_values());
    let is_shard = |name: &String| is_shard_name(name) || (listed.contains(name) && name.ends_with(EXTENSION));
    let mut names = folder.names()?;
    names.retain(|name| (name == WEIGHTS || name == INDEX || is_shard(name)) && !folder.path().join(name).is_dir());
    Ok(names)
}

/// Whether [`free_shard_names`] could give it.
fn is_shard_name(name: &str) -> bool {
    let is_number = |part: &&str| part.parse::<u32>().is_ok();
    match Vec::from_iter(name.strip_suffix(EXTENSION).unwrap_or_default().split('-'))[..] {
        ["model", number, "of", count] => [number, count].iter().all(is_number),
        ["model", number, "of", count, suffix] => [number, count, suffix].iter().all(is_number),
        _ => false,
    }
}
