//! Finds a checkpoint's tensors, in one file or across the shards of an index.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use candle_core::{DType, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::disk::folder_of;
use super::dtypes::common_float;
use super::entry::{Access, Entry, Stamp};
use super::error::file_error;
use super::file::{self, PICKLE};
use super::folder::{Folder, open_saved};
use super::journal::is_inside;
use super::names::{INDEX, WEIGHTS};
use super::records::{FORMAT_VERSION, RESERVED, VERSION_KEY};
use super::text::read_text_in;

const MAX_INDEX_MIB: u64 = 100;

/// A checkpoint whose headers have been read and checked.
pub struct Source {
    pub path: PathBuf,
    pub entries: BTreeMap<String, Entry>,
    metadata: BTreeMap<String, String>,
    /// That of shards. It keeps a save from removing them before they are read.
    _folder: Option<Folder>,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Source {
    /// Opens a file, an index, or a folder that holds either.
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_dir() {
            let folder = Folder::open(path)?;
            let name = choose_in(&folder)?;
            return if is_index(Path::new(&name)) {
                Self::open_index(folder, name.as_ref())
            } else {
                Self::file_in(&folder, name)
            };
        }
        match path.file_name() {
            Some(name) if is_index(path) => Self::open_index(Folder::open(folder_of(path))?, name.as_ref()),
            _ => Self::of_file(open_saved(path, file::open_regular)?, path.into()),
        }
    }

    pub fn file_in(folder: &Folder, name: impl AsRef<Path>) -> Result<Self> {
        let path = folder.path().join(&name);
        Self::of_file(file::open_regular(&folder.locate(name)?).map_err(|cause| file_error(&path, cause))?, path)
    }

    fn of_file(file: File, path: PathBuf) -> Result<Self> {
        let (entries, metadata) = file::contents(file, &path, |file| Ok(Access::Open(file)))?;
        Ok(Self { path, entries, metadata, _folder: None })
    }

    fn open_index(folder: Folder, name: &Path) -> Result<Self> {
        let path = folder.path().join(name);
        let weight_map = read_index(&folder, name)?;
        let mut entries: BTreeMap<String, Entry> = BTreeMap::new();
        let mut metadata = BTreeMap::new();
        for shard in weight_map.values().collect::<BTreeSet<_>>() {
            // Links are followed: Hugging Face's cache is made of them.
            if !is_inside(Path::new(shard)) {
                return Err(file_error(&path, format_args!("the shard {shard:?} is outside the index's folder")));
            }
            let place = folder.locate(shard)?;
            let file = file::open_regular(&place).map_err(|cause| file_error(&place, cause))?;
            let (tensors, shard_metadata) = file::contents(file, &place, |file| Stamp::of(&file).map(Access::Closed))?;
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
        Ok(Self { path, entries, metadata, _folder: Some(folder) })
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

fn is_index(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"))
}

/// The file that an index names for each tensor.
pub fn read_index(folder: &Folder, name: &Path) -> Result<BTreeMap<String, String>> {
    let index: Index = serde_json::from_str(&read_text_in(folder, name, MAX_INDEX_MIB)?)
        .map_err(|cause| file_error(&folder.path().join(name), format_args!("not a shard index: {cause}")))?;
    Ok(index.weight_map)
}

/// The name of the one checkpoint in a folder.
fn choose_in(folder: &Folder) -> Result<String> {
    let mut names = folder.names()?;
    // macOS leaves a hidden `._name` beside each file on some drives.
    names.retain(|name| !name.starts_with('.'));
    let ending = |endings: &[&str]| -> Vec<&str> {
        names.iter().map(String::as_str).filter(|name| endings.iter().any(|ending| name.ends_with(ending))).collect()
    };
    // As in `transformers`, the single file comes before an index.
    let standard = Vec::from_iter([WEIGHTS, INDEX].into_iter().find(|name| names.contains(*name)));
    let by_preference: [Vec<&str>; 3] = [standard, ending(&[".safetensors.index.json"]), ending(&[".safetensors"])];
    let candidates = by_preference.into_iter().find(|kind| !kind.is_empty()).unwrap_or_default();
    let pickles = ending(&[".bin", ".pt", ".pth"]);
    let cause = match (candidates.as_slice(), pickles.first()) {
        (&[name], _) => return Ok(name.to_owned()),
        ([], Some(pickle)) => format!("the folder holds only {pickle}, which is {PICKLE}"),
        ([], None) => "the folder holds no safetensors file and no shard index".into(),
        (several, _) => format!("the folder holds several checkpoints; name one of {}", several.join(", ")),
    };
    Err(file_error(folder.path(), cause))
}
