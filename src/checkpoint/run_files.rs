//! Which files of a folder belong to a run.

use std::collections::BTreeSet;
use std::path::Path;

use candle_core::{Result, bail};

use super::folder::Folder;
use super::model_files::files_of_model;
use super::names::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, EXTENSION, RUN_WITHOUT_BASE, STATES, WEIGHTS};
use super::source::Source;

/// The record that makes a file a run's.
pub const RUN_RECORD: &str = "run";

/// The file that has the record of the folder's run, if one can be read.
pub fn find_run(folder: &Folder) -> Option<Source> {
    let mut files = [RUN_WITHOUT_BASE, WEIGHTS].into_iter().filter_map(|name| Source::file_in(folder, name).ok());
    files.find(|file| file.record_text(RUN_RECORD).is_some())
}

/// The files of the folder's run, apart from its optimiser's.
pub fn files_of_run(folder: &Folder) -> &'static [&'static str] {
    match find_run(folder) {
        Some(file) if file.path.ends_with(WEIGHTS) => &[WEIGHTS],
        Some(_) => &[RUN_WITHOUT_BASE, ADAPTER_CONFIG, ADAPTER_WEIGHTS],
        None => &[],
    }
}

/// The name of a run's optimiser's file.
pub fn state_name(step: usize, crc32: u32) -> String {
    format!("step-{step}-{crc32:08x}{EXTENSION}")
}

/// Whether [`state_name`] could give it.
pub fn is_state_name(name: &str) -> bool {
    let parsed = || {
        let (step, crc32) = name.strip_prefix("step-")?.strip_suffix(EXTENSION)?.split_once('-')?;
        Some(state_name(step.parse().ok()?, u32::from_str_radix(crc32, 16).ok()?))
    };
    parsed().is_some_and(|written| written == name)
}

/// The files of a folder without which a run could not be resumed.
pub struct NeededFiles {
    of_run: BTreeSet<String>,
    /// A model beside a run that doesn't store its base.
    of_base: BTreeSet<String>,
}

impl NeededFiles {
    pub fn of(folder: &Folder) -> Result<Self> {
        let own = if folder.has(STATES)? { files_of_run(folder) } else { &[] };
        let mut of_run = BTreeSet::from_iter(own.iter().copied().map(String::from));
        if folder.path().ends_with(STATES) {
            of_run.extend(folder.names()?.into_iter().filter(|name| is_state_name(name)));
        }
        let mut of_base = if own.contains(&RUN_WITHOUT_BASE) { files_of_model(folder)? } else { BTreeSet::new() };
        if !of_base.is_empty() {
            // It would hide shards.
            of_base.insert(WEIGHTS.into());
        }
        Ok(Self { of_run, of_base })
    }

    /// Refuses a change to the file `name` if it is one of them.
    pub fn check_spares(&self, name: &Path) -> Result<()> {
        let name = name.to_string_lossy();
        if self.of_run.contains(&*name) {
            bail!("{name} belongs to a run, which could not be resumed without it; use `Run::save`, or another path")
        }
        if self.of_base.contains(&*name) {
            bail!(
                "{name} would replace the folder's model, which may be the only copy of the base of its LoRA run; \
                 use another path, or remove that model"
            )
        }
        Ok(())
    }
}
