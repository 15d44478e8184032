//! Counts what some work asks of its back end, for the tests and `check_device`.

use std::cell::Cell;

use super::scoped::with_value;

/// What this crate's ops did. candle's own are not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Tally {
    /// Kernels and matrix products.
    pub launches: usize,
    /// Those of them that rounded a result to f16 or bf16.
    pub half_roundings: usize,
    /// The longest run of additions behind one result of each launch, summed over the launches.
    pub additions: usize,
    /// Copies from a GPU, each of which waits for it.
    pub readbacks: usize,
    /// Copies to a GPU.
    pub uploads: usize,
    /// The only other waits.
    pub waits_to_free_uploads: usize,
    /// The most bytes of uploads that candle's pool held at once.
    pub most_pooled_bytes: usize,
}

thread_local!(static TALLY: Cell<Option<Tally>> = const { Cell::new(None) });

/// The result of `work`, and what it did on this thread.
pub fn tally<T>(work: impl FnOnce() -> T) -> (T, Tally) {
    let (result, tally) = with_value(&TALLY, Some(Tally::default()), work);
    (result, tally.unwrap_or_default())
}

/// Changes the tally, if one is being kept.
pub fn count(change: impl FnOnce(&mut Tally)) {
    if let Some(mut tally) = TALLY.get() {
        change(&mut tally);
        TALLY.set(Some(tally));
    }
}
