//! Spreads tasks over candle's thread pool.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;

use candle_core::utils::barrier_pool;
use candle_core::{Result, bail};

use crate::kernel::launch::panic_message;

pub fn count() -> usize {
    barrier_pool().n_workers() + 1
}

/// Calls `work` on ranges that cover `0..tasks` once. It must run no tensor op: the pool can't be re-entered.
/// A panic becomes an error, because one that crossed the pool would poison it for the whole process.
pub fn spread(name: &str, tasks: usize, parallel: bool, work: &(dyn Fn(Range<usize>) + Sync)) -> Result<()> {
    let failure = OnceLock::new();
    let guarded = |range| {
        if failure.get().is_none()
            && let Err(panic) = catch_unwind(AssertUnwindSafe(|| work(range)))
        {
            failure.get_or_init(|| panic_message(panic));
        }
    };
    if parallel && tasks > 1 {
        barrier_pool().execute_chunked(tasks, guarded);
    } else {
        guarded(0..tasks);
    }
    match failure.get() {
        Some(message) => bail!("{name}: {message}"),
        None => Ok(()),
    }
}
