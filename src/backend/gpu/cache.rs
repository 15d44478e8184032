//! Keeps compiled kernels.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, LazyLock, Mutex};

use candle_core::Result;

use crate::tensor::lock;

/// Compiled kernels. Each is built once, however many threads ask, and building one holds up no other.
pub struct Cache<K, V>(LazyLock<Mutex<HashMap<K, Entry<V>>>>);

type Entry<V> = Arc<Mutex<Option<V>>>;

impl<K: Hash + Eq, V: Clone> Default for Cache<K, V> {
    fn default() -> Self {
        Self::new()
    }
}

impl<K: Hash + Eq, V: Clone> Cache<K, V> {
    pub const fn new() -> Self {
        Self(LazyLock::new(Mutex::default))
    }

    /// A failure is not remembered.
    pub fn get_or_build(&self, key: K, build: impl FnOnce() -> Result<V>) -> Result<V> {
        let entry = lock(&self.0).entry(key).or_default().clone();
        let mut entry = lock(&entry);
        match &*entry {
            Some(kernel) => Ok(kernel.clone()),
            None => Ok(entry.insert(build()?).clone()),
        }
    }
}
