//! The hidden folder in which a save writes its files, and the removal of those that killed saves left.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::disk::if_found;
use super::journal::PENDING;

const PREFIX: &str = ".candle-layers-partial-";
/// The first file in it. It is locked for as long as its save lives.
const LOCK: &str = "lock";

/// It is deleted when dropped.
pub struct Staging {
    folder: TempDir,
    _lock: File,
}

impl Staging {
    pub fn within(parent: &Path) -> io::Result<Self> {
        for earlier in all_in(parent) {
            // What can't be removed only takes room, and must not fail a save.
            let _ = remove_if_abandoned(&earlier);
        }
        // Until it is locked, another save may take it for abandoned.
        loop {
            let folder = tempfile::Builder::new().prefix(PREFIX).tempdir_in(parent)?;
            let Some(lock) = if_found(File::create(folder.path().join(LOCK)))? else { continue };
            // Where locks don't work, nothing counts as abandoned.
            let _ = lock.lock();
            if folder.path().join(LOCK).try_exists()? {
                return Ok(Self { folder, _lock: lock });
            }
        }
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}

fn all_in(parent: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(PREFIX)).map(|entry| entry.path())
}

/// Whether some process is saving in `parent` now.
pub fn has_live_save(parent: &Path) -> bool {
    let is_locked = |lock: File| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock));
    all_in(parent).chain([parent.join(PENDING)]).any(|folder| File::open(folder.join(LOCK)).is_ok_and(is_locked))
}

fn remove_if_abandoned(path: &Path) -> io::Result<()> {
    // An empty one may be about to get its lock, and that must not be removed in turn.
    if fs::remove_dir(path).is_ok() {
        return Ok(());
    }
    let lock = if_found(File::options().write(true).open(path.join(LOCK)))?;
    lock.as_ref().map(File::try_lock).transpose()?;
    fs::remove_dir_all(path)
}
