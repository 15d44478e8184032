//! The file of metrics: a line of JSON for each step, and for each validation.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

/// It has no times, so that the same run always gives the same file.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum Metric {
    Step {
        step: usize,
        loss: f64,
        /// Those that the loss is the mean over.
        tokens: usize,
        lr: f64,
        /// Before clipping.
        gradient_norm: f64,
        /// Those of the step's records in the data file.
        lines: Vec<u64>,
    },
    Validation {
        step: usize,
        validation_loss: f64,
    },
}

pub struct Metrics {
    path: PathBuf,
    file: File,
}

impl Metrics {
    /// Keeps the first `bytes` of the file. Any more are from steps that were not saved, and will be taken again.
    pub fn open(path: &Path, bytes: u64) -> Result<Self> {
        let open = || {
            let file = File::options().append(true).create(true).open(path)?;
            file.set_len(bytes.min(file.metadata()?.len()))?;
            std::io::Result::Ok(file)
        };
        Ok(Self { path: path.into(), file: open().with_context(|| path.display().to_string())? })
    }

    pub fn add(&mut self, metric: &Metric) -> Result<()> {
        let line = serde_json::to_string(metric)? + "\n";
        self.file.write_all(line.as_bytes()).with_context(|| self.path.display().to_string())
    }

    /// Puts the file on disk, and gives its size.
    pub fn sync(&self) -> Result<u64> {
        self.file.sync_all()?;
        Ok(self.file.metadata()?.len())
    }

    /// All so far, but for any line that has been edited into something else.
    pub fn read(&self) -> Result<impl Iterator<Item = Metric>> {
        let lines = BufReader::new(File::open(&self.path)?).lines().map_while(Result::ok);
        Ok(lines.filter_map(|line| serde_json::from_str(&line).ok()))
    }
}
