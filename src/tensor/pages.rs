//! Host memory for outputs. Faulting in a fresh buffer 4 KiB at a time takes longer than most kernels.

use candle_core::{DType, Error, Result};

/// An empty vector with room for `count` elements.
pub fn reserve<T>(count: usize) -> Result<Vec<T>> {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    super::heap::prepare_for(count.saturating_mul(size_of::<T>()));
    let mut values = Vec::<T>::new();
    values.try_reserve_exact(count).map_err(|_| out_of_memory(count))?;
    #[cfg(target_os = "linux")]
    ask_for_huge_pages(values.as_mut_ptr().cast(), count * size_of::<T>());
    Ok(values)
}

/// `collect`, with an error where that would abort for lack of memory.
pub fn collected<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut values = reserve(items.len())?;
    values.extend(items);
    Ok(values)
}

/// `vec![T::default(); count]`, likewise.
pub fn zeroed<T: Clone + Default>(count: usize) -> Result<Vec<T>> {
    collected(std::iter::repeat_n(T::default(), count))
}

/// Fails if the host has no room for `count` elements of `dtype`. candle's own allocations abort, so this goes first.
pub fn check_room(count: usize, dtype: DType) -> Result<()> {
    /// Where less than this can't be had, nothing can.
    const LEAST_CHECKED_BYTES: usize = 1 << 20;
    let bytes = count.saturating_mul(dtype.size_in_bytes());
    if bytes >= LEAST_CHECKED_BYTES {
        let mut room = Vec::<u8>::new();
        room.try_reserve_exact(bytes).map_err(|_| out_of_memory(count))?;
        // Otherwise the compiler may take the unused allocation to succeed.
        std::hint::black_box(room);
    }
    Ok(())
}

fn out_of_memory(count: usize) -> Error {
    Error::msg(format!("not enough memory for a tensor of {count} elements"))
}

#[cfg(target_os = "linux")]
fn ask_for_huge_pages(start: *mut u8, bytes: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    if bytes >= HUGE_PAGE {
        // SAFETY: the advice changes no contents, and covers only pages that the allocation touches.
        // If it is refused, the pages stay small.
        unsafe {
            let lead = start.addr() % libc::sysconf(libc::_SC_PAGESIZE) as usize;
            libc::madvise(start.wrapping_sub(lead).cast(), bytes + lead, libc::MADV_HUGEPAGE);
        }
    }
}
