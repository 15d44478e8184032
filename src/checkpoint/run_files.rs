//! Which files of a folder belong to a run.

use std::path::PathBuf;

use candle_core::{Result, bail};

use super::folder::Folder;
use super::names::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, EXTENSION, RUN_WITHOUT_BASE, STATES, WEIGHTS};
use super::source::Source;

/// The record that makes a file a run's.
pub const RUN_RECORD: &str = "run";

/// The files of the folder's run, apart from its optimiser's, and first the one with its record.
/// None if it has no run that can be read.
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

/// Refuses changes after which a run could not be resumed.
pub fn check_spares_run<'a>(folder: &Folder, changed: impl Iterator<Item = &'a PathBuf>) -> Result<()> {
    let files = if folder.has(STATES)? { files_of_run(folder) } else { &[] };
    let is_of_states = folder.path().ends_with(STATES);
    for name in changed.filter_map(|name| name.to_str()) {
        if files.contains(&name) || (is_of_states && is_state_name(name) && folder.has(name)?) {
            bail!("{name} belongs to a run, which could not be resumed without it; use `Run::save`, or another path")
        }
    }
    Ok(())
}
