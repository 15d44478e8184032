//! A folder's files as its last save left them, even one that was killed.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use candle_core::Result;

use super::disk::{folder_of, if_found};
use super::error::file_error;
use super::journal::{Journal, PENDING};
use super::lock::lock_folder;

/// No save of several files changes the folder while this lives.
pub struct Folder {
    path: PathBuf,
    pending: Journal,
    _lock: Option<File>,
}

impl Folder {
    /// Waits for a save that is under way.
    pub fn open(path: &Path) -> Result<Self> {
        if !path.metadata().map_err(|cause| file_error(path, cause))?.is_dir() {
            return Err(file_error(path, "a folder is needed, and this is not one"));
        }
        let lock = lock_folder(path, File::try_lock_shared);
        let pending = Journal::pending_in(path).map_err(|cause| file_error(path, cause))?;
        Ok(Self { path: path.into(), pending, _lock: lock })
    }

    /// Waits for all readers and writers, and finishes what a killed save left pending.
    pub(super) fn open_to_write(path: &Path) -> io::Result<Self> {
        let lock = lock_folder(path, File::try_lock);
        Journal::pending_in(path)?.finish(path)?;
        Ok(Self { _lock: lock, ..Self::unlocked(path) })
    }

    /// For one in which no save is pending.
    pub(super) fn unlocked(path: &Path) -> Self {
        Self { path: path.into(), pending: Journal::default(), _lock: None }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Where to read the file `name`.
    pub fn locate(&self, name: impl AsRef<Path>) -> Result<PathBuf> {
        self.pending.locate(&self.path, name.as_ref()).map_err(|cause| file_error(&self.path, cause))
    }

    pub fn has(&self, name: impl AsRef<Path>) -> Result<bool> {
        let path = self.locate(name)?;
        path.try_exists().map_err(|cause| file_error(&path, cause))
    }

    /// The names of its own entries.
    pub fn names(&self) -> Result<BTreeSet<String>> {
        let listed = self.path.read_dir().and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let listed = listed.map_err(|cause| file_error(&self.path, cause))?;
        let mut paths = BTreeSet::from_iter(listed.iter().map(|entry| PathBuf::from(entry.file_name())));
        paths.extend(self.pending.written.iter().filter(|path| path.iter().count() == 1).cloned());
        for removed in &self.pending.removed {
            paths.remove(removed);
        }
        Ok(paths.iter().filter_map(|path| path.to_str()).map(String::from).collect())
    }
}

/// Calls `open` on the place of one file. It waits for no lock, unless a save is moving files in its folder.
pub fn open_saved<T>(path: &Path, open: impl Fn(&Path) -> io::Result<T>) -> Result<T> {
    let in_file = |cause| file_error(path, cause);
    let found = if_found(open(path)).map_err(in_file)?;
    let folder = folder_of(path);
    match (found, path.file_name()) {
        (Some(file), _) if !folder.join(PENDING).try_exists().map_err(in_file)? => Ok(file),
        (_, Some(name)) if folder.is_dir() => {
            let folder = Folder::open(folder)?;
            open(&folder.locate(name)?).map_err(in_file)
        }
        _ => open(path).map_err(in_file),
    }
}
