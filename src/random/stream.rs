//! The state of a layer that draws at each call.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

use super::{derive, fresh_seed};

/// A seed and a count of calls. Clones share the count, so they never draw the same numbers.
#[derive(Clone, Debug)]
pub struct Stream {
    seed: u64,
    calls: Arc<AtomicU64>,
}

/// The stored form.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StreamState {
    seed: u64,
    calls: u64,
}

impl Stream {
    /// With no seed, takes a fresh one from the system.
    pub(crate) fn new(seed: Option<u64>) -> Self {
        StreamState { seed: seed.unwrap_or_else(fresh_seed), calls: 0 }.into()
    }

    /// The key from which one call's elements draw.
    pub(crate) fn next_key(&self) -> u64 {
        derive(self.seed, self.calls.fetch_add(1, Ordering::Relaxed))
    }

    pub(crate) fn state(&self) -> StreamState {
        StreamState { seed: self.seed, calls: self.calls.load(Ordering::Relaxed) }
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

impl From<StreamState> for Stream {
    fn from(StreamState { seed, calls }: StreamState) -> Self {
        Self { seed, calls: Arc::new(calls.into()) }
    }
}
