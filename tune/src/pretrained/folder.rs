//! Finds a model's files, and reads the small ones.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde_json::{Map, Value};

/// The largest tokenizers have about 35 MiB.
const MAX_TEXT_MIB: u64 = 256;

/// A folder of the user's, or of the hub's cache.
pub struct Folder {
    path: PathBuf,
    /// What others can open it by: its name on the hub, or its absolute path.
    name: String,
    #[cfg(feature = "hub")]
    snapshot: Option<super::hub::Snapshot>,
}

impl Folder {
    /// Of a model on the hub, this fetches all but the weights.
    pub fn open(model: &Path) -> Result<Self> {
        if model.is_dir() {
            return Ok(Self {
                path: model.into(),
                name: std::path::absolute(model)?.to_string_lossy().into(),
                #[cfg(feature = "hub")]
                snapshot: None,
            });
        }
        ensure!(!model.exists(), "{} is a file; the model's folder or name comes first", model.display());
        match model.to_str().filter(|name| may_be_on_the_hub(name)) {
            Some(name) => Self::fetch(name),
            None => bail!("there is no folder {}", model.display()),
        }
    }

    #[cfg(feature = "hub")]
    fn fetch(name: &str) -> Result<Self> {
        let snapshot = super::hub::Snapshot::open(name)?;
        Ok(Self { path: snapshot.folder.clone(), name: name.into(), snapshot: Some(snapshot) })
    }

    #[cfg(not(feature = "hub"))]
    fn fetch(name: &str) -> Result<Self> {
        bail!("there is no folder {name}, and this build lacks the feature `hub` to fetch it")
    }

    /// Its path, once it has its weights.
    pub fn with_weights(&self) -> Result<&Path> {
        #[cfg(feature = "hub")]
        if let Some(snapshot) = &self.snapshot {
            snapshot.fetch_weights()?;
        }
        Ok(&self.path)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn has(&self, name: &str) -> bool {
        self.path.join(name).exists()
    }

    /// The object in a JSON file. It is empty if there is no such file.
    pub fn json(&self, name: &str) -> Result<Map<String, Value>> {
        if !self.has(name) {
            return Ok(Map::new());
        }
        let path = self.path.join(name);
        serde_json::from_str(&read_text(&path)?).with_context(|| path.display().to_string())
    }
}

/// Whether it has the form `owner/model`.
fn may_be_on_the_hub(name: &str) -> bool {
    let is_word = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|each| each.is_ascii_alphanumeric() || "-_.".contains(each))
    };
    name.split_once('/').is_some_and(|(owner, model)| is_word(owner) && is_word(model))
}

/// A text file, with or without a byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let read = || {
        let file = File::open(path)?;
        ensure!(file.metadata()?.len() <= MAX_TEXT_MIB << 20, "it is larger than the limit of {MAX_TEXT_MIB} MiB");
        let mut text = String::new();
        DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file).read_to_string(&mut text)?;
        Ok(text)
    };
    read().with_context(|| path.display().to_string())
}
