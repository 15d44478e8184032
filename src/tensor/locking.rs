//! Locks that outlive a panic.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// For what a panic, in a user's code too, can't leave half changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
