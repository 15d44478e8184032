//! The files of a run, and the order in which they change. `docs/checkpoints.md` describes them.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use candle_core::Result;

use crate::checkpoint::{PARTIAL_PREFIX, file_error, staging_in, sync_folder};

const MODEL: &str = "model.safetensors";
const STATES: &str = "optimiser";
const EXTENSION: &str = ".safetensors";
const PREVIOUS: &str = "previous";
const LOCK: &str = ".lock";

/// The name of an optimiser state file. It differs from save to save, so a new state never replaces the one that the
/// model's file still names.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StateName {
    pub step: usize,
    pub crc32: u32,
}

impl StateName {
    fn file_name(self) -> String {
        format!("step-{}-{:08x}{EXTENSION}", self.step, self.crc32)
    }

    fn parse(file_name: &str) -> Option<Self> {
        let (step, crc32) = file_name.strip_prefix("step-")?.strip_suffix(EXTENSION)?.split_once('-')?;
        let name = Self { step: step.parse().ok()?, crc32: u32::from_str_radix(crc32, 16).ok()? };
        (name.file_name() == file_name).then_some(name)
    }
}

pub struct Folder {
    /// As the user gave it.
    path: PathBuf,
    canonical: PathBuf,
    /// While this file is open, no other process saves here.
    _lock: Option<File>,
}

impl Folder {
    /// Opens the folder for reading.
    pub fn open(path: &Path) -> Result<Self> {
        let canonical = path.canonicalize().map_err(|cause| file_error(path, cause))?;
        if !canonical.is_dir() {
            return Err(file_error(path, "a run is a folder, and this is not one"));
        }
        Ok(Self { path: path.into(), canonical, _lock: None })
    }

    /// Creates the folder if it is missing, and locks it for saving.
    pub fn create(path: &Path) -> Result<Self> {
        let states = path.join(STATES);
        let lock = fs::create_dir_all(&states).and_then(|()| File::create(states.join(LOCK)));
        let lock =
            lock.map_err(|cause| file_error(&states, format_args!("this folder can't be made or written: {cause}")))?;
        // Some network file systems can't lock, and that should not lose a run.
        let _ = lock.lock();
        Ok(Self { _lock: Some(lock), ..Self::open(path)? })
    }

    /// The same however the path was written.
    pub fn identity(&self) -> &Path {
        &self.canonical
    }

    pub fn model(&self) -> PathBuf {
        self.path.join(MODEL)
    }

    pub fn state(&self, name: StateName) -> PathBuf {
        self.states().join(name.file_name())
    }

    /// Writes a new save. It replaces this run's `own` save. Another run's save is set aside instead, and its new path
    /// is returned.
    pub fn replace(
        &self,
        own: Option<StateName>,
        new: StateName,
        write_state: impl FnOnce(&Path) -> Result<()>,
        write_model: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Option<PathBuf>> {
        let in_folder = |cause| file_error(&self.path, cause);
        self.remove_unfinished(own).map_err(in_folder)?;
        let mut old_states = self.list_states(|name| name.ends_with(EXTENSION)).map_err(in_folder)?;
        old_states.retain(|state| state.is_file());
        // States without a model are another run's too: its model may have been renamed.
        let is_other_run = own.is_none() && (self.model().exists() || !old_states.is_empty());

        // All that takes room is written first, so a full disk changes nothing that was there.
        let staging = staging_in(&self.states()).map_err(in_folder)?;
        let staged_state = staging.path().join(STATES);
        let staged_model = staging.path().join(MODEL);
        write_state(&staged_state)?;
        write_model(&staged_model)?;

        let state = self.state(new);
        let commit = || {
            let set_aside = if is_other_run { Some(self.set_aside(&old_states, staging.path())?) } else { None };
            fs::rename(staged_state, &state)?;
            sync_folder(&self.states())?;
            // A link is replaced, and not its target, which may be another run's model.
            fs::rename(staged_model, self.model())?;
            sync_folder(&self.path).map(|()| set_aside)
        };
        let set_aside = commit().map_err(in_folder)?;
        let replaced = if is_other_run { old_states } else { Vec::from_iter(own.map(|own| self.state(own))) };
        remove_all(replaced.into_iter().filter(|old| *old != state));
        Ok(set_aside)
    }

    fn states(&self) -> PathBuf {
        self.path.join(STATES)
    }

    /// The entries of the states' folder whose names are wanted.
    fn list_states(&self, is_wanted: impl Fn(&str) -> bool) -> io::Result<Vec<PathBuf>> {
        let entries: Vec<_> = fs::read_dir(self.states())?.collect::<io::Result<_>>()?;
        let wanted = entries.iter().filter(|entry| is_wanted(&entry.file_name().to_string_lossy()));
        Ok(wanted.map(fs::DirEntry::path).collect())
    }

    /// Frees the room that killed saves took.
    fn remove_unfinished(&self, own: Option<StateName>) -> io::Result<()> {
        let is_superseded = |name: &str| own.is_some_and(|own| StateName::parse(name).is_some_and(|name| name != own));
        let unfinished = self.list_states(|name| name.starts_with(PARTIAL_PREFIX) || is_superseded(name))?;
        remove_all(unfinished);
        Ok(())
    }

    /// Hard-links the model and `states` under `previous`, so that the folder itself stays complete meanwhile.
    fn set_aside(&self, states: &[PathBuf], staging: &Path) -> io::Result<PathBuf> {
        let copy = staging.join(PREVIOUS);
        fs::create_dir_all(copy.join(STATES))?;
        if self.model().exists() {
            link(&self.model(), &copy.join(MODEL))?;
        }
        for state in states {
            link(state, &copy.join(STATES).join(state.file_name().expect("it was listed")))?;
        }
        sync_folder(&copy.join(STATES))?;
        sync_folder(&copy)?;

        let previous = self.path.join(PREVIOUS);
        if previous.symlink_metadata().is_ok() {
            let mut numbered = (1..).map(|number| self.path.join(format!("{PREVIOUS}-{number}")));
            let free = numbered.find(|path| path.symlink_metadata().is_err()).expect("one is free");
            fs::rename(&previous, free)?;
        }
        fs::rename(copy, &previous)?;
        sync_folder(&self.path)?;
        Ok(previous)
    }
}

/// What can't be removed only takes room, and must not fail a save.
fn remove_all(paths: impl IntoIterator<Item = PathBuf>) {
    for path in paths {
        let _ = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    }
}

/// A copy, where the file system has no hard links.
fn link(from: &Path, to: &Path) -> io::Result<()> {
    fs::hard_link(from.canonicalize()?, to).or_else(|_| fs::copy(from, to).and_then(|_| File::open(to)?.sync_all()))
}
