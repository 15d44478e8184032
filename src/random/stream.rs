//! The state of a layer that draws at each call.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::seed::{derive, fresh_seed};

/// A seed and a count of calls. Clones share the count, so they never draw the same numbers.
#[derive(Clone, Debug)]
pub struct Stream {
    seed: u64,
    calls: Arc<AtomicU64>,
}

impl Stream {
    /// With no seed, takes a fresh one from the system.
    pub(crate) fn new(seed: Option<u64>) -> Self {
        Self::resumed((seed.unwrap_or_else(fresh_seed), 0))
    }

    /// The key from which one call's elements draw.
    pub(crate) fn next_key(&self) -> u64 {
        derive(self.seed, self.calls.fetch_add(1, Ordering::Relaxed))
    }

    /// The seed, and the number of calls so far.
    pub(crate) fn position(&self) -> (u64, u64) {
        (self.seed, self.calls.load(Ordering::Relaxed))
    }

    /// A stream that goes on from a [`position`](Self::position), with a count of its own.
    pub(crate) fn resumed((seed, calls): (u64, u64)) -> Self {
        Self { seed, calls: Arc::new(calls.into()) }
    }

    /// Equal for clones.
    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.calls).addr()
    }
}

impl Default for Stream {
    fn default() -> Self {
        Self::new(None)
    }
}
