//! The lock that keeps a folder's saves apart, and its readers from a save. It is on the folder itself, so that it
//! needs no right to write there.

use std::fs::{File, TryLockError};
use std::path::Path;
use std::time::{Duration, Instant};

use super::staging::has_live_save;

const POLL: Duration = Duration::from_millis(5);
/// A save shows itself well within this time. Any other holder is a program such as `flock`, which may never let go.
const WAIT_FOR_A_SAVE: Duration = Duration::from_secs(3);
/// Readers don't show themselves, and a large model takes this long to load.
const WAIT_FOR_READERS: Duration = Duration::from_secs(120);

/// Takes the lock by `try_lock`, until the file is closed. `None` where it can't be had, which must not fail a save.
pub fn lock_folder(folder: &Path, try_lock: fn(&File) -> Result<(), TryLockError>) -> Option<File> {
    let file = File::open(folder).ok()?;
    let mut waiting_since = Instant::now();
    let mut exclusive_since = waiting_since;
    loop {
        match try_lock(&file) {
            Ok(()) => return Some(file),
            Err(TryLockError::Error(_)) => return None,
            Err(TryLockError::WouldBlock) => std::thread::sleep(POLL),
        }
        if has_live_save(folder) {
            (waiting_since, exclusive_since) = (Instant::now(), Instant::now());
        } else if file.try_lock_shared().is_ok() {
            file.unlock().ok()?;
            exclusive_since = Instant::now();
        }
        if exclusive_since.elapsed() > WAIT_FOR_A_SAVE || waiting_since.elapsed() > WAIT_FOR_READERS {
            return None;
        }
    }
}
