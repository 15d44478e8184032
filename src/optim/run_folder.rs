//! The files of a run, and the order in which they change. `docs/checkpoints.md` describes them.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use candle_core::Result;

use crate::checkpoint::{PARTIAL_PREFIX, file_error, sync_folder};

const MODEL: &str = "model.safetensors";
const STATES: &str = "optimiser";
const STATE_PREFIX: &str = "step-";
const PREVIOUS: &str = "previous";
const LOCK: &str = ".lock";

/// It differs from save to save, so a new state never replaces the one that the model's file still names.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StateName {
    pub step: usize,
    pub crc32: u32,
}

pub struct Folder {
    /// As the user gave it.
    path: PathBuf,
    canonical: PathBuf,
    /// While it is open, no other process saves here.
    _lock: Option<File>,
}

impl Folder {
    /// To read from.
    pub fn open(path: &Path) -> Result<Self> {
        let canonical = path.canonicalize().map_err(|cause| file_error(path, cause))?;
        if !canonical.is_dir() {
            return Err(file_error(path, "a run is a folder, and this is not one"));
        }
        Ok(Self { path: path.into(), canonical, _lock: None })
    }

    /// To save in.
    pub fn create(path: &Path) -> Result<Self> {
        let states = path.join(STATES);
        let lock = fs::create_dir_all(&states).and_then(|()| File::create(states.join(LOCK)));
        let lock = lock.map_err(|cause| file_error(path, cause))?;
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

    pub fn state(&self, StateName { step, crc32 }: StateName) -> PathBuf {
        self.path.join(STATES).join(format!("{STATE_PREFIX}{step}-{crc32:08x}.safetensors"))
    }

    /// Puts a new save in the place of the `own` one, or of another run's, which is set aside at the path that it returns.
    /// Each of the two writers replaces its file in one step.
    pub fn replace(
        &self,
        own: Option<StateName>,
        new: StateName,
        write_state: impl FnOnce(&Path) -> Result<()>,
        write_model: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Option<PathBuf>> {
        let in_folder = |cause| file_error(&self.path, cause);
        self.remove_unfinished(own).map_err(in_folder)?;
        let states = files_in(&self.path.join(STATES), |name| name.ends_with(".safetensors")).map_err(in_folder)?;
        let state = self.state(new);
        let is_anothers = own.is_none() && self.model().exists();

        write_state(&state)?;
        let set_aside = is_anothers.then(|| self.set_aside(&states)).transpose().map_err(in_folder)?;
        write_model(&self.model())?;
        // The save is complete, and a failure to tidy up loses nothing.
        let replaced = if is_anothers { states } else { Vec::from_iter(own.map(|own| self.state(own))) };
        for old in replaced.iter().filter(|&old| *old != state) {
            let _ = fs::remove_file(old);
        }
        Ok(set_aside)
    }

    /// Frees the room that killed or failed saves took.
    fn remove_unfinished(&self, own: Option<StateName>) -> io::Result<()> {
        let states = self.path.join(STATES);
        let mut unfinished = files_in(&states, |name| name.starts_with(PARTIAL_PREFIX))?;
        unfinished.extend(files_in(&self.path, |name| name.starts_with(&format!("{PARTIAL_PREFIX}{MODEL}")))?);
        if let Some(own) = own {
            let of_runs = files_in(&states, |name| name.starts_with(STATE_PREFIX))?;
            unfinished.extend(of_runs.into_iter().filter(|state| *state != self.state(own)));
        }
        unfinished.iter().try_for_each(fs::remove_file)
    }

    /// Gives the model and `states` second names under `previous`. So the folder itself stays whole meanwhile.
    fn set_aside(&self, states: &[PathBuf]) -> io::Result<PathBuf> {
        let staging = tempfile::Builder::new().prefix(".previous-").tempdir_in(&self.path)?;
        let copy = staging.path().join(PREVIOUS);
        fs::create_dir_all(copy.join(STATES))?;
        link(&self.model(), &copy.join(MODEL))?;
        for state in states {
            link(state, &copy.join(STATES).join(state.file_name().expect("it was listed")))?;
        }
        sync_folder(&copy.join(STATES))?;
        sync_folder(&copy)?;

        let previous = self.path.join(PREVIOUS);
        if previous.symlink_metadata().is_ok() {
            let mut older = (1..).map(|number| self.path.join(format!("{PREVIOUS}-{number}")));
            fs::rename(&previous, older.find(|path| path.symlink_metadata().is_err()).expect("one is free"))?;
        }
        fs::rename(copy, &previous)?;
        sync_folder(&self.path)?;
        Ok(previous)
    }
}

fn files_in(folder: &Path, is_wanted: impl Fn(&str) -> bool) -> io::Result<Vec<PathBuf>> {
    let entries: Vec<_> = fs::read_dir(folder)?.collect::<io::Result<_>>()?;
    let wanted = entries.iter().filter(|entry| is_wanted(&entry.file_name().to_string_lossy()));
    Ok(wanted.map(fs::DirEntry::path).filter(|path| path.is_file()).collect())
}

/// A copy, where the file system has no hard links.
fn link(from: &Path, to: &Path) -> io::Result<()> {
    fs::hard_link(from.canonicalize()?, to).or_else(|_| fs::copy(from, to).and_then(|_| File::open(to)?.sync_all()))
}
