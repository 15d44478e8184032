//! Makes the second run of a recomputed closure draw what the first one drew.

use std::cell::RefCell;

use candle_core::{Result, bail};

enum Run {
    /// With the keys that it has drawn.
    First(Vec<u64>),
    /// With the keys that it has yet to draw.
    Again(Box<dyn Iterator<Item = u64>>),
}

thread_local! {
    /// The closures that are running, the innermost last.
    static RUNS: RefCell<Vec<Run>> = const { RefCell::new(Vec::new()) };
}

/// Whether this thread is in the second run of a closure that was given to [`recompute`](super::recompute()).
///
/// A layer with state of its own, such as running statistics, should then leave that state alone.
pub fn is_recomputing() -> bool {
    RUNS.with_borrow(|runs| runs.iter().any(|run| matches!(run, Run::Again(_))))
}

/// The key that `draw` gives, or in a second run the one that it gave at this point of the first.
pub fn replayable_key(draw: impl FnOnce() -> u64) -> u64 {
    RUNS.with_borrow_mut(|runs| {
        // A second run hides its draws from the runs around it.
        let innermost_again = runs.iter().rposition(|run| matches!(run, Run::Again(_)));
        let runs = &mut runs[innermost_again.unwrap_or(0)..];
        let key = match runs.first_mut() {
            Some(Run::Again(keys)) => keys.next().unwrap_or_else(draw),
            _ => draw(),
        };
        for run in runs {
            if let Run::First(keys) = run {
                keys.push(key);
            }
        }
        key
    })
}

/// The result of `function`, and the keys that it drew.
pub fn run_first<T>(function: impl FnOnce() -> Result<T>) -> Result<(T, Vec<u64>)> {
    match within(Run::First(Vec::new()), function) {
        (result, Some(Run::First(keys))) => Ok((result?, keys)),
        _ => bail!("recompute: its runs did not nest"),
    }
}

pub fn run_again<T>(keys: impl IntoIterator<Item = u64> + 'static, function: impl FnOnce() -> Result<T>) -> Result<T> {
    within(Run::Again(Box::new(keys.into_iter())), function).0
}

fn within<T>(run: Run, function: impl FnOnce() -> T) -> (T, Option<Run>) {
    /// Ends the run after a panic too.
    struct Unwind {
        outer_runs: usize,
    }

    impl Drop for Unwind {
        fn drop(&mut self) {
            RUNS.with_borrow_mut(|runs| runs.truncate(self.outer_runs));
        }
    }

    let _unwind = Unwind { outer_runs: RUNS.with_borrow(Vec::len) };
    RUNS.with_borrow_mut(|runs| runs.push(run));
    let result = function();
    (result, RUNS.with_borrow_mut(Vec::pop))
}
