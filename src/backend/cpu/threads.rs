//! Spreads tasks over candle's thread pool.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use candle_core::utils::barrier_pool;
use candle_core::{Result, bail};

use crate::backend::panic::panic_message;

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
        share_out(tasks, guarded);
    } else {
        guarded(0..tasks);
    }
    match failure.get() {
        Some(message) => bail!("{name}: {message}"),
        None => Ok(()),
    }
}

/// On a cache line of its own.
#[repr(align(128))]
struct Cursor(AtomicUsize);

/// Each thread starts on the same share at every call, which is then still in its cache, and afterwards helps
/// with the others'.
fn share_out(tasks: usize, work: impl Fn(Range<usize>) + Sync) {
    const STEPS_PER_SHARE: usize = 8;
    let threads = count();
    let share = tasks.div_ceil(threads);
    let step = share.div_ceil(STEPS_PER_SHARE);
    let cursors: Vec<_> = (0..threads).map(|owner| Cursor((owner * share).into())).collect();
    barrier_pool().execute(|thread| {
        for owner in (thread..threads).chain(0..thread) {
            let (cursor, end) = (&cursors[owner].0, tasks.min((owner + 1) * share));
            while cursor.load(Relaxed) < end
                && let start = cursor.fetch_add(step, Relaxed)
                && start < end
            {
                work(start..end.min(start + step));
            }
        }
    });
}
