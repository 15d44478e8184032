//! What becomes of the files that a run's folder had before a save.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use candle_core::Result;

use super::stored::Record;
use crate::checkpoint::names::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, EXTENSION, STATES, WEIGHTS};
use crate::checkpoint::{FileSet, Folder, files_of_model, files_of_run, is_state_name};

const PREVIOUS: &str = "previous";

/// Makes way for the save `new`, which has `extra` files too. The run's `own` last save is removed. Any other run,
/// model or adapter that is in the way moves to a subfolder, whose path is returned.
pub fn make_way<'a>(
    set: &mut FileSet,
    own: Option<&Record>,
    new: &Record,
    extra: impl Iterator<Item = &'a String>,
) -> Result<Option<PathBuf>> {
    let folder = set.folder();
    remove_unfinished_states(folder);
    let mut own_files = own.map(files_of).unwrap_or_default();
    if own.is_some() {
        own_files.extend(states_in(folder, is_state_name)?);
    }

    let mut in_the_way = files_of(new);
    if new.base.is_none() && !own_files.contains(Path::new(WEIGHTS)) {
        in_the_way.extend(files_of_model(folder)?.into_iter().map(PathBuf::from));
    }
    if own.is_none() {
        in_the_way.extend(files_of_run(folder).iter().map(PathBuf::from));
        // States without a model are another run's too: its model may have been renamed.
        in_the_way.extend(states_in(folder, |name| name.ends_with(EXTENSION))?);
    }
    let mut to_keep = present(folder, in_the_way.difference(&own_files).cloned())?;
    if own.is_none() && !to_keep.is_empty() {
        to_keep.extend(present(folder, extra.map(PathBuf::from))?);
    }

    let previous = if to_keep.is_empty() { None } else { Some(set_aside(set, &to_keep)?) };
    own_files.iter().chain(&to_keep).for_each(|name| set.remove(name));
    Ok(previous)
}

/// The first release staged its saves there. What can't be removed only takes room, and must not fail a save.
fn remove_unfinished_states(folder: &Folder) {
    let entries = fs::read_dir(folder.path().join(STATES)).into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(".partial-")) {
        let _ = fs::remove_dir_all(entry.path()).or_else(|_| fs::remove_file(entry.path()));
    }
}

/// All but the optimiser's.
fn files_of(record: &Record) -> BTreeSet<PathBuf> {
    let of_peft = [ADAPTER_CONFIG, ADAPTER_WEIGHTS].into_iter().filter(|_| record.has_peft_files());
    of_peft.chain([record.file_name()]).map(PathBuf::from).collect()
}

fn states_in(folder: &Folder, is_wanted: fn(&str) -> bool) -> Result<Vec<PathBuf>> {
    let mut states = Vec::new();
    if folder.has(STATES)? {
        for entry in fs::read_dir(folder.path().join(STATES))? {
            let entry = entry?;
            if is_wanted(&entry.file_name().to_string_lossy()) && !entry.file_type()?.is_dir() {
                states.push(Path::new(STATES).join(entry.file_name()));
            }
        }
    }
    Ok(states)
}

fn present(folder: &Folder, names: impl Iterator<Item = PathBuf>) -> Result<Vec<PathBuf>> {
    names.filter_map(|name| folder.has(&name).map(|has| has.then_some(name)).transpose()).collect()
}

fn set_aside(set: &mut FileSet, names: &[PathBuf]) -> Result<PathBuf> {
    for name in names {
        set.link(name, &Path::new(PREVIOUS).join(name))?;
    }
    let present = set.folder().names()?;
    if present.contains(PREVIOUS) {
        let mut numbered = (1..).map(|number| format!("{PREVIOUS}-{number}"));
        set.rename(PREVIOUS, numbered.find(|name| !present.contains(name)).expect("one is free"));
    }
    Ok(set.folder().path().join(PREVIOUS))
}
