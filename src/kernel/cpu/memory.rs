//! Output allocation, and the raw addresses that the threads of a launch share.

use std::marker::PhantomData;

use candle_core::{CpuStorage, DType, Result, Storage, bail};

use crate::kernel::geometry::Slot;
use crate::kernel::launch::Job;
use crate::kernel::program::MAX_OPERANDS;
use crate::kernel::storage::StorageMut;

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

/// Asks for the cache line at any address, valid or not. Stable Rust has this only for x86.
#[inline(always)]
pub fn prefetch<T>(_address: *const T) {
    // SAFETY: every x86-64 has SSE, and a prefetch never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
}

/// The first element of each operand's buffer.
pub struct Buffers<'a> {
    starts: [*mut u8; MAX_OPERANDS],
    borrow: PhantomData<&'a mut CpuStorage>,
}

// SAFETY: the storages stay locked for `'a`, and the drivers give each output element to one thread.
unsafe impl Sync for Buffers<'_> {}

macro_rules! start_and_length {
    ($storage:expr, $pointer:ident) => {
        match $storage {
            CpuStorage::F32(values) => (values.$pointer() as *mut u8, values.len()),
            CpuStorage::F64(values) => (values.$pointer() as *mut u8, values.len()),
            CpuStorage::F16(values) => (values.$pointer() as *mut u8, values.len()),
            CpuStorage::BF16(values) => (values.$pointer() as *mut u8, values.len()),
            _ => (std::ptr::null_mut(), 0),
        }
    };
}

impl<'a> Buffers<'a> {
    /// Checks that each operand lies inside its buffer, which the drivers then rely on.
    pub fn new(job: &Job, read: &'a [&Storage], written: &'a mut [StorageMut]) -> Result<Self> {
        let mut starts = [std::ptr::null_mut(); MAX_OPERANDS];
        for (operand, start) in job.geometry.operands.iter().zip(&mut starts) {
            let length;
            (*start, length) = match operand.slot {
                Slot::Read(index) => match read[index] {
                    Storage::Cpu(storage) => start_and_length!(storage, as_ptr),
                    _ => bail!("{}: an input is not on the CPU", job.name),
                },
                Slot::Written(index) => match &mut written[index] {
                    StorageMut::Cpu(storage) => start_and_length!(&mut **storage, as_mut_ptr),
                    _ => bail!("{}: an output is not on the CPU", job.name),
                },
            };
            if job.geometry.last_offset(operand) >= length {
                bail!("{}: a tensor's shape reaches past its {length} stored elements", job.name)
            }
        }
        Ok(Self { starts, borrow: PhantomData })
    }

    pub fn address(&self, operand: usize, dtype: DType, offset: usize) -> *mut u8 {
        self.starts[operand].wrapping_add(offset * dtype.size_in_bytes())
    }
}
