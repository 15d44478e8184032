//! The raw addresses that the threads of a launch share.

use std::marker::PhantomData;

use candle_core::{CpuStorage, DType, Result, Storage, bail};

use crate::backend::geometry::Slot;
use crate::backend::job::{Job, MAX_OPERANDS};
use crate::tensor::StorageMut;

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
