//! Spreads tasks over candle's thread pool.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use candle_core::utils::barrier_pool;
use candle_core::{Result, bail};
use smallvec::SmallVec;

use crate::backend::panic::panic_message;
use crate::tensor::with_value;

thread_local!(static STAYS_ON_ITS_THREAD: Cell<bool> = const { Cell::new(false) });

pub fn count() -> usize {
    barrier_pool().n_workers() + 1
}

/// The tasks that fall to one thread.
pub type Tasks<'a> = &'a mut dyn Iterator<Item = usize>;

/// Calls `work` once on each thread, with tasks that together cover `0..tasks` once. It must run no tensor op: the
/// pool can't be re-entered.
///
/// A panic becomes an error, because one that crossed the pool would poison it for the whole process.
pub fn parallel_for(name: &str, tasks: usize, parallel: bool, work: &(dyn Fn(Tasks) + Sync)) -> Result<()> {
    let failure = OnceLock::new();
    let guarded = |tasks: Tasks| {
        if let Err(error) = catching(name, || work(tasks)) {
            failure.get_or_init(|| error);
        }
    };
    if parallel && tasks > 1 && !STAYS_ON_ITS_THREAD.get() {
        share_out(tasks, guarded);
    } else {
        guarded(&mut (0..tasks));
    }
    failure.into_inner().map_or(Ok(()), Err)
}

/// Runs `work` on this thread, and turns a panic into an error.
pub fn catching(name: &str, work: impl FnOnce()) -> Result<()> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(()) => Ok(()),
        Err(panic) => bail!("{name}: {}", panic_message(panic)),
    }
}

/// Shares out, among at most `threads`, whole launches that are too small to be shared out themselves. `work` may
/// launch this crate's kernels on CPU tensors, and no task may write what another reads.
///
/// The threads are new ones. A launch locks its tensors and then the pool, so tasks that locked theirs within the pool
/// could deadlock with another thread that reads the same.
pub fn parallel_launches(tasks: usize, threads: usize, work: &(dyn Fn(usize) -> Result<()> + Sync)) -> Result<()> {
    let threads = threads.min(count());
    if threads < 2 {
        return (0..tasks).try_for_each(work);
    }
    let next = AtomicUsize::new(0);
    let failure = OnceLock::new();
    let take_tasks = || {
        let mut claimed = std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&task| task < tasks);
        if let (Err(error), _) = with_value(&STAYS_ON_ITS_THREAD, true, || claimed.try_for_each(work)) {
            failure.get_or_init(|| error);
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..threads {
            // The others do the work of one that can't start.
            let _ = std::thread::Builder::new().spawn_scoped(scope, take_tasks);
        }
        take_tasks();
    });
    failure.into_inner().map_or(Ok(()), Err)
}

/// On a cache line of its own.
#[repr(align(128))]
struct Cursor(AtomicUsize);

/// Each thread starts on the same share at every call, which is then still in its cache, and afterwards helps
/// with the others'.
fn share_out(tasks: usize, work: impl Fn(Tasks) + Sync) {
    const STEPS_PER_SHARE: usize = 32;
    let threads = count();
    let share = tasks.div_ceil(threads);
    let step = share.div_ceil(STEPS_PER_SHARE);
    let cursors: SmallVec<[_; 8]> = (0..threads).map(|owner| Cursor((owner * share).into())).collect();
    let claim = |owner: usize| {
        let cursor = &cursors[owner].0;
        let end = tasks.min((owner + 1) * share);
        // Reading first spares a finished share's cache line a write.
        if cursor.load(Relaxed) >= end {
            return None;
        }
        let start = cursor.fetch_add(step, Relaxed);
        Some(start..end.min(start + step))
    };
    barrier_pool().execute(|thread| {
        let owners = (thread..threads).chain(0..thread);
        work(&mut owners.flat_map(|owner| std::iter::from_fn(move || claim(owner))).flatten());
    });
}
