//! The CUDA and Metal back ends.
//!
//! [`trace`] records a formula, [`plan`] decides a launch and [`source`] prints its kernel. All three are plain
//! code, shared by the two drivers and by the emulator that tests them without a GPU.

#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(test)]
pub mod emulator;
#[cfg(feature = "metal")]
pub mod metal;
mod plan;
mod source;
mod trace;

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use candle_core::Result;
pub use trace::Tracer;

/// Compiled kernels. Each is built once, however many threads ask, and building one holds up no other.
struct Cache<K, V>(LazyLock<Mutex<HashMap<K, Entry<V>>>>);

type Entry<V> = Arc<Mutex<Option<V>>>;

impl<K: Hash + Eq, V: Clone> Cache<K, V> {
    const fn new() -> Self {
        Self(LazyLock::new(Mutex::default))
    }

    /// A failure is not remembered.
    fn get_or_build(&self, key: K, build: impl FnOnce() -> Result<V>) -> Result<V> {
        let entry = self.0.lock().unwrap_or_else(PoisonError::into_inner).entry(key).or_default().clone();
        let mut entry = entry.lock().unwrap_or_else(PoisonError::into_inner);
        match &*entry {
            Some(kernel) => Ok(kernel.clone()),
            None => Ok(entry.insert(build()?).clone()),
        }
    }
}
