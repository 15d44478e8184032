//! Memory for a CPU tensor.

use candle_core::{CpuStorage, DType, Result, bail};

/// # Safety
/// Every element must be written before it is read.
pub unsafe fn allocate(count: usize, dtype: DType) -> Result<CpuStorage> {
    // SAFETY: the caller writes before reading.
    Ok(unsafe {
        match dtype {
            DType::F32 => CpuStorage::F32(uninitialised(count)?),
            DType::F64 => CpuStorage::F64(uninitialised(count)?),
            DType::F16 => CpuStorage::F16(uninitialised(count)?),
            DType::BF16 => CpuStorage::BF16(uninitialised(count)?),
            _ => bail!("a kernel can't write {dtype:?}"),
        }
    })
}

/// # Safety
/// Every element must be written before it is read.
pub unsafe fn uninitialised<T: bytemuck::Pod>(count: usize) -> Result<Vec<T>> {
    let mut values = Vec::<T>::new();
    if values.try_reserve_exact(count).is_err() {
        bail!("not enough memory for a tensor of {count} elements")
    }
    #[cfg(target_os = "linux")]
    ask_for_huge_pages(values.as_mut_ptr().cast(), count * size_of::<T>());
    // SAFETY: the capacity is there, and the caller writes before reading.
    unsafe { values.set_len(count) };
    Ok(values)
}

/// Faulting in a fresh buffer 4 KiB at a time takes longer than most kernels.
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
