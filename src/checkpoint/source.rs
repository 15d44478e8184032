//! Finds a checkpoint's tensors, in one file or across the shards of an index.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use candle_core::{DType, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::dtypes::common_float;
use super::entry::Entry;
use super::error::file_error;
use super::file::{self, PICKLE};
use super::records::{FORMAT_VERSION, RESERVED, VERSION_KEY};
use super::text::read_text;

const MAX_INDEX_MIB: u64 = 100;
pub const WEIGHTS: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";

/// A checkpoint whose headers have been read and checked.
pub struct Source {
    pub path: PathBuf,
    pub entries: BTreeMap<String, Entry>,
    metadata: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        let path = if path.is_dir() { path.join(choose_in(path)?) } else { path.to_owned() };
        if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
            return Self::open_index(path);
        }
        let (entries, metadata) = file::open(&path)?;
        Ok(Self { path, entries, metadata })
    }

    fn open_index(path: PathBuf) -> Result<Self> {
        let weight_map = read_index(&path)?;
        let mut entries: BTreeMap<String, Entry> = BTreeMap::new();
        let mut metadata = BTreeMap::new();
        for shard in weight_map.values().collect::<BTreeSet<_>>() {
            // Links are followed: Hugging Face's cache is made of them.
            if !Path::new(shard).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
                return Err(file_error(&path, format_args!("the shard {shard:?} is outside the index's folder")));
            }
            let (tensors, shard_metadata) = file::open(&path.with_file_name(shard))?;
            let is_in_its_shard =
                |(name, _): &(String, Entry)| weight_map.get(name).is_none_or(|listed| listed == shard);
            for (name, entry) in tensors.into_iter().filter(is_in_its_shard) {
                if let Some(duplicate) = entries.get(&name)
                    && !(duplicate.dtype()? == entry.dtype()? && duplicate.has_same_values(&entry)?)
                {
                    let cause = format!("it doesn't list {name:?}, which differs between {shard:?} and another shard");
                    return Err(file_error(&path, cause));
                }
                entries.insert(name, entry);
            }
            metadata.extend(shard_metadata);
        }
        if let Some((name, shard)) = weight_map.iter().find(|(name, _)| !entries.contains_key(*name)) {
            return Err(file_error(&path, format_args!("the index puts {name:?} in {shard:?}, which lacks it")));
        }
        Ok(Self { path, entries, metadata })
    }

    /// The narrowest dtype that holds all its floats as they are.
    pub fn float_dtype(&self) -> Result<Option<DType>> {
        let dtypes: Vec<DType> = self.entries.values().map(Entry::dtype).collect::<Result<_>>()?;
        Ok(dtypes.into_iter().filter(DType::is_float).reduce(common_float))
    }

    pub fn user_metadata(&self) -> BTreeMap<String, String> {
        self.metadata.clone().into_iter().filter(|(key, _)| !key.starts_with(RESERVED)).collect()
    }

    pub fn record_text(&self, name: &str) -> Option<&str> {
        self.metadata.get(&format!("{RESERVED}{name}")).map(String::as_str)
    }

    /// One of the crate's own records, if the file has it.
    pub fn record<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let Some(text) = self.record_text(name) else { return Ok(None) };
        let version = self.metadata.get(VERSION_KEY).map_or("missing", String::as_str);
        if version != FORMAT_VERSION {
            let cause =
                format!("its format version is {version}, and this release of candle-layers reads {FORMAT_VERSION}");
            return Err(file_error(&self.path, cause));
        }
        serde_json::from_str(text)
            .map_err(|cause| file_error(&self.path, format_args!("its {name} record is not valid: {cause}")))
    }
}

/// The file that an index names for each tensor.
pub fn read_index(path: &Path) -> Result<BTreeMap<String, String>> {
    let index: Index = serde_json::from_str(&read_text(path, MAX_INDEX_MIB)?)
        .map_err(|cause| file_error(path, format_args!("not a shard index: {cause}")))?;
    Ok(index.weight_map)
}

/// The name of the one checkpoint in a folder.
fn choose_in(folder: &Path) -> Result<String> {
    let listing = folder.read_dir().map_err(|cause| file_error(folder, cause))?;
    let names = listing.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    // macOS leaves a hidden `._name` beside each file on some drives.
    let names: BTreeSet<String> = names.filter(|name| !name.starts_with('.')).collect();
    let ending = |endings: &[&str]| -> Vec<&str> {
        names.iter().map(String::as_str).filter(|name| endings.iter().any(|ending| name.ends_with(ending))).collect()
    };
    let standard = [WEIGHTS, INDEX].into_iter().filter(|name| names.contains(*name)).collect();
    let by_preference: [Vec<&str>; 3] = [standard, ending(&[".safetensors.index.json"]), ending(&[".safetensors"])];
    let candidates = by_preference.into_iter().find(|kind| !kind.is_empty()).unwrap_or_default();
    let pickles = ending(&[".bin", ".pt", ".pth"]);
    let cause = match (candidates.as_slice(), pickles.first()) {
        (&[name], _) => return Ok(name.to_owned()),
        ([], Some(pickle)) => format!("the folder holds only {pickle}, which is {PICKLE}"),
        ([], None) => "the folder holds no safetensors file and no shard index".into(),
        (several, _) => format!("the folder holds several checkpoints; name one of {}", several.join(", ")),
    };
    Err(file_error(folder, cause))
}
