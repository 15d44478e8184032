//! Lets glibc's allocator keep the pages of freed tensors for the next step's, up to a bound. It changes no setting.
//!
//! Left alone, glibc maps each block over 32 MiB afresh, and gives the end of its heap back to the system as a step
//! frees its tensors. The kernel then clears all those pages again, which takes longer than most kernels.

use std::hint::black_box;
use std::sync::Once;

/// The largest block that glibc learns to take from its heap.
const BLOCK_BYTES: usize = (32 << 20) - (256 << 10);
/// The reserved room is one part in so many of the machine's or the container's memory, up to the most.
const SHARE_OF_MEMORY: usize = 8;
const MOST_RESERVED_BYTES: usize = 4 << 30;
/// A program whose tensors are all smaller reserves nothing.
const LEAST_LARGE_BYTES: usize = 1 << 20;
const CONTAINER_LIMITS: [&str; 2] = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
/// A user who sets one of these has chosen how the heap behaves.
const TUNING_VARIABLES: [&str; 5] =
    ["MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_", "MALLOC_PERTURB_", "GLIBC_TUNABLES"];

/// Call it before a tensor of `bytes` is allocated.
pub fn prepare_for(bytes: usize) {
    static THRESHOLDS: Once = Once::new();
    static ROOM: Once = Once::new();
    THRESHOLDS.call_once(raise_thresholds);
    if bytes >= LEAST_LARGE_BYTES && !ROOM.is_completed() && is_main_thread() {
        ROOM.call_once(reserve_room);
    }
}

/// Gives the system all the heap's free pages.
pub fn release() {
    // SAFETY: it touches only free memory.
    unsafe { libc::malloc_trim(0) };
}

/// Once it has freed such a block, glibc takes smaller ones from its heaps, and lets twice as much lie idle at their ends.
fn raise_thresholds() {
    // SAFETY: the block is never used, and `free` takes a null pointer too.
    unsafe { libc::free(black_box(libc::malloc(BLOCK_BYTES))) };
}

/// Leaves a long free stretch in the heap, below a byte that is never freed. glibc serves a block of any size from there
/// before it maps one, and can't trim it. Until its pages are used they are only addresses.
fn reserve_room() {
    // SAFETY: the blocks are never used, and each is freed or shrunk once.
    unsafe {
        let blocks = (0..reserved_bytes() / BLOCK_BYTES).map(|_| black_box(libc::malloc(BLOCK_BYTES)));
        let mut blocks = Vec::from_iter(blocks);
        blocks.sort();
        if let Some(highest) = blocks.pop() {
            black_box(libc::realloc(highest, 1));
        }
        blocks.into_iter().for_each(|block| libc::free(block));
    }
}

fn reserved_bytes() -> usize {
    if TUNING_VARIABLES.iter().any(|name| std::env::var_os(name).is_some()) || are_addresses_scarce() {
        return 0;
    }
    // SAFETY: these only ask.
    let [pages, page_bytes] = [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
    let installed = usize::try_from(pages.saturating_mul(page_bytes)).unwrap_or(0);
    let memory = CONTAINER_LIMITS.into_iter().filter_map(number_in).fold(installed, usize::min);
    (memory / SHARE_OF_MEMORY).min(MOST_RESERVED_BYTES)
}

/// Whether even unused addresses count against a limit.
fn are_addresses_scarce() -> bool {
    const NEVER_OVERCOMMIT: usize = 2;
    let is_limited = |resource| {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: it writes only to `limit`.
        unsafe { libc::getrlimit(resource, &mut limit) };
        limit.rlim_cur != libc::RLIM_INFINITY
    };
    is_limited(libc::RLIMIT_AS)
        || is_limited(libc::RLIMIT_DATA)
        || number_in("/proc/sys/vm/overcommit_memory") == Some(NEVER_OVERCOMMIT)
}

fn number_in(path: &str) -> Option<usize> {
    std::fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// The heaps of other threads are only 64 MiB long.
fn is_main_thread() -> bool {
    // SAFETY: it only asks.
    unsafe { libc::syscall(libc::SYS_gettid) == libc::c_long::from(libc::getpid()) }
}
