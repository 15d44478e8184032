//! Which files of a folder belong to a run.

use std::path::{Path, PathBuf};

use candle_core::{Result, bail};

use super::folder::Folder;
use super::names::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, RUN_WITHOUT_BASE, STATES, WEIGHTS};
use super::source::Source;

/// The record that makes a file a run's.
pub const RUN_RECORD: &str = "run";

/// The files of the folder's run, apart from its optimiser's. None if it has no run that can be read.
pub fn files_of_run(folder: &Folder) -> &'static [&'static str] {
    let has_record = |name| Source::file_in(folder, name).is_ok_and(|source| source.record_text(RUN_RECORD).is_some());
    if has_record(RUN_WITHOUT_BASE) {
        &[RUN_WITHOUT_BASE, ADAPTER_CONFIG, ADAPTER_WEIGHTS]
    } else if has_record(WEIGHTS) {
        &[WEIGHTS]
    } else {
        &[]
    }
}

/// Refuses changes after which the folder's run could not be resumed.
pub fn check_spares_run<'a>(folder: &Folder, mut changed: impl Iterator<Item = &'a PathBuf>) -> Result<()> {
    let files = if folder.has(STATES)? { files_of_run(folder) } else { &[] };
    if let Some(name) = changed.find(|name| files.iter().any(|file| Path::new(file) == *name)) {
        bail!(
            "{} belongs to a run, which could not be resumed without it; save with `Run::save`, or in another place",
            name.display()
        )
    }
    Ok(())
}
