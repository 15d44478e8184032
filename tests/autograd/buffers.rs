//! Counts each thread's buffers of one odd size, which no bookkeeping ever has.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

/// The shape of an f32 tensor that is counted.
pub const COUNTED: (usize, usize) = (211, 37);

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub made: isize,
    pub alive: isize,
    /// The most that were alive at once.
    pub peak: isize,
    /// Those that are alive in allocations of any size.
    pub bytes: isize,
}

thread_local!(static COUNTS: Cell<Counts> = const { Cell::new(Counts { made: 0, alive: 0, peak: 0, bytes: 0 }) });

/// The result of `function`, and the buffers that it made. `alive` is negative if it freed more.
pub fn count<T>(function: impl FnOnce() -> T) -> (T, Counts) {
    let outer = COUNTS.take();
    let result = function();
    let inner = COUNTS.get();
    COUNTS.set(Counts {
        made: outer.made + inner.made,
        alive: outer.alive + inner.alive,
        peak: outer.peak.max(outer.alive + inner.peak),
        bytes: outer.bytes + inner.bytes,
    });
    (result, inner)
}

fn note(layout: Layout, change: isize) {
    let mut counts = COUNTS.get();
    counts.bytes += change * layout.size() as isize;
    if layout.size() == COUNTED.0 * COUNTED.1 * size_of::<f32>() {
        counts.made += change.max(0);
        counts.alive += change;
        counts.peak = counts.peak.max(counts.alive);
    }
    COUNTS.set(counts);
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work, and `note` allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        note(layout, 1);
        // SAFETY: passed on to the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        note(layout, -1);
        // SAFETY: passed on to the caller.
        unsafe { System.dealloc(pointer, layout) }
    }
}
