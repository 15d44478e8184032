//! The raw addresses that the threads of a launch share.

use std::marker::PhantomData;

use candle_core::{DType, Result, Storage, bail};
use smallvec::SmallVec;

use crate::backend::geometry::{Geometry, Operand, Slot};
use crate::backend::job::Buffer;
use crate::backend::signature::MAX_OPERANDS;
use crate::tensor::{StorageMut, bytes_of};

pub const CACHE_LINE: usize = 64;

/// Asks for the cache line at any address, valid or not. Stable Rust has this only for x86.
#[inline(always)]
pub fn prefetch<T>(_address: *const T) {
    // SAFETY: every x86-64 has SSE, and a prefetch never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
}

/// [`prefetch`] for each cache line's worth of `count` elements.
#[inline(always)]
pub fn prefetch_run<T>(start: *const T, count: usize) {
    for line in 0..(count * size_of::<T>()).div_ceil(CACHE_LINE) {
        prefetch(start.wrapping_byte_add(line * CACHE_LINE));
    }
}

/// The bytes of a buffer that lies in `storage`.
pub fn bytes_in<'a>(name: &str, buffer: &Buffer, storage: &'a Storage) -> Result<&'a [u8]> {
    let Storage::Cpu(storage) = storage else { bail!("{name}: a tensor is not on the CPU") };
    let size = buffer.dtype.size_in_bytes();
    match bytes_of(storage)?.get(buffer.offset * size..(buffer.offset + buffer.length) * size) {
        Some(bytes) => Ok(bytes),
        None => bail!("{name}: a tensor's shape reaches past its stored elements"),
    }
}

/// The first element of each operand's buffer.
pub struct Buffers<'a> {
    starts: [*mut u8; MAX_OPERANDS],
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: the storages stay locked for `'a`, and the drivers give each output element to one thread.
unsafe impl Sync for Buffers<'_> {}

impl<'a> Buffers<'a> {
    /// Checks that each operand lies inside its buffer, which the drivers then rely on.
    #[inline(always)]
    pub fn new(
        name: &str,
        geometry: &Geometry,
        last_offset: impl Fn(&Operand) -> usize,
        read: &'a [&Storage],
        written: &'a mut [StorageMut],
    ) -> Result<Self> {
        let mut starts = [std::ptr::null_mut(); MAX_OPERANDS];
        // One pointer for each buffer: taking a second would invalidate the first.
        let mut taken = SmallVec::<[_; 4]>::new();
        written.iter_mut().for_each(|storage| taken.push(storage.host_bytes()));
        for (operand, start) in geometry.operands.iter().zip(&mut starts) {
            let buffer = match operand.slot {
                Slot::Read(index) => match read[index] {
                    Storage::Cpu(storage) => {
                        bytes_of(storage).map(|bytes| Some((bytes.as_ptr().cast_mut(), bytes.len())))?
                    }
                    _ => None,
                },
                Slot::Written(index) => taken[index],
            };
            let Some((first_byte, bytes)) = buffer else { bail!("{name}: a tensor is not on the CPU") };
            let size = operand.dtype.size_in_bytes();
            if last_offset(operand).saturating_add(1).saturating_mul(size) > bytes {
                bail!("{name}: a tensor's shape reaches past its {} stored elements", bytes / size)
            }
            *start = first_byte;
        }
        Ok(Self { starts, borrow: PhantomData })
    }

    pub fn address(&self, operand: usize, dtype: DType, offset: usize) -> *mut u8 {
        self.starts[operand].wrapping_add(offset * dtype.size_in_bytes())
    }
}
