//! The state of a layer that draws at each call.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::seed::{derive, fresh_seed};

/// A seed and a count of calls. Clones share the count, so they never draw the same numbers.
#[derive(Clone, Debug)]
pub struct Stream {
    seed: u64,
    calls: Arc<AtomicU64>,
    /// Each rank of a job draws numbers of its own. The rank belongs to the process, so no load or reset changes it.
    rank: usize,
}

impl Stream {
    /// With no seed, takes a fresh one from the system.
    pub(crate) fn new(seed: Option<u64>) -> Self {
        Self { seed: seed.unwrap_or_else(fresh_seed), calls: Arc::default(), rank: 0 }
    }

    /// The key from which one call's elements draw.
    pub(crate) fn next_key(&self) -> u64 {
        let key = derive(self.seed, self.calls.fetch_add(1, Ordering::Relaxed));
        if self.rank == 0 { key } else { derive(key, self.rank as u64) }
    }

    pub(crate) fn calls(&self) -> u64 {
        self.calls.load(Ordering::Relaxed)
    }

    /// The seed, and the number of calls so far.
    pub(crate) fn position(&self) -> (u64, u64) {
        (self.seed, self.calls())
    }

    /// A stream of this rank that goes on from a [`position`](Self::position), with a count of its own.
    pub(crate) fn resumed(&self, (seed, calls): (u64, u64)) -> Self {
        Self { seed, calls: Arc::new(calls.into()), rank: self.rank }
    }

    /// Goes on from rank 0's [`position`](Self::position), with the numbers of `rank`.
    pub(crate) fn resume_on_rank(&mut self, (seed, calls): (u64, u64), rank: usize) {
        self.seed = seed;
        self.calls.store(calls, Ordering::Relaxed);
        self.rank = rank;
    }

    pub(crate) fn skip_to(&self, calls: u64) {
        self.calls.fetch_max(calls, Ordering::Relaxed);
    }

    /// An id that clones of one stream share.
    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.calls).addr()
    }
}

impl Default for Stream {
    fn default() -> Self {
        Self::new(None)
    }
}
