//! Fills new allocations with a pattern. A recycled one may otherwise hold the answer that a kernel failed to write.

use std::alloc::{GlobalAlloc, Layout, System};

const POISON: u8 = 0x7b;

struct Poisoning;

#[global_allocator]
static ALLOCATOR: Poisoning = Poisoning;

// SAFETY: it is the system's allocator, and writes only within the blocks that it hands out.
unsafe impl GlobalAlloc for Poisoning {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the layout is the caller's, and the block has its size.
        unsafe {
            let block = System.alloc(layout);
            if !block.is_null() {
                block.write_bytes(POISON, layout.size());
            }
            block
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: passed on to the caller.
        unsafe { System.dealloc(block, layout) }
    }
}
