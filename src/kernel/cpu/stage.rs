//! Moves strided or half-precision data to and from small dense blocks that the loops can run over.

use std::slice;

use bytemuck::Pod;
use candle_core::DType;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::loops::Span;
use super::simd::{InstructionSet, SingleVector, Vectorised};
use crate::kernel::launch::Job;
use crate::kernel::program::MAX_OPERANDS;

/// A rectangle of one operand.
#[derive(Clone, Copy)]
pub struct Tile {
    pub start: *mut u8,
    pub dtype: DType,
    pub rows: usize,
    pub columns: usize,
    pub row_stride: usize,
    pub column_stride: usize,
}

/// A type that the loops compute in.
pub trait Compute: Pod + Default + From<f32> + Send + Sync {
    const DTYPE: DType;

    fn from_f64(value: f64) -> Self;
    fn to_f64(self) -> f64;

    /// A span with the job's options and no operands yet.
    fn span(job: &Job, instructions: InstructionSet) -> Span<Self> {
        Span {
            instructions,
            options: job.options.map(Self::from_f64),
            operands: [std::ptr::null_mut(); MAX_OPERANDS],
            operand_count: job.geometry.operands.len(),
            columns: 0,
            rows: 1,
            row_strides: [0; MAX_OPERANDS],
        }
    }
}

impl Compute for f32 {
    const DTYPE: DType = DType::F32;

    fn from_f64(value: f64) -> Self {
        value as f32
    }

    fn to_f64(self) -> f64 {
        self.into()
    }
}

impl Compute for f64 {
    const DTYPE: DType = DType::F64;

    fn from_f64(value: f64) -> Self {
        value
    }

    fn to_f64(self) -> f64 {
        self
    }
}

impl Tile {
    pub fn has_contiguous_rows(&self) -> bool {
        self.column_stride == 1 || self.columns == 1
    }

    pub fn is_contiguous(&self) -> bool {
        self.has_contiguous_rows() && (self.row_stride == self.columns || self.rows == 1)
    }

    /// Copies the tile to `block`, row after row.
    ///
    /// # Safety
    /// The tile must be readable, and `block` must have room for it.
    pub unsafe fn gather<T: Compute>(self, block: *mut T, instructions: InstructionSet) {
        // SAFETY: passed on to the caller. Each arm names the tile's own element type.
        unsafe {
            match self.dtype {
                DType::F16 if self.suits_slices::<T>() => self.runs(block.cast(), |half, wide| widen_f16(half, wide)),
                DType::BF16 if self.suits_slices::<T>() => {
                    self.runs(block.cast(), |half, wide| instructions.run(WidenBf16(half, wide)));
                }
                DType::F16 => self.each(block, |from: *mut f16, to| to.write(from.read().to_f32().into())),
                DType::BF16 => self.each(block, |from: *mut bf16, to| to.write(from.read().to_f32().into())),
                DType::F32 => self.each(block, |from: *mut f32, to| to.write(from.read().into())),
                _ => self.each(block, |from: *mut f64, to| to.write(T::from_f64(from.read()))),
            }
        }
    }

    /// The reverse of [`Tile::gather`], rounding to nearest.
    ///
    /// # Safety
    /// The tile must be writable, and `block` must hold its elements.
    pub unsafe fn scatter<T: Compute>(self, block: *mut T, instructions: InstructionSet) {
        // SAFETY: as for `gather`.
        unsafe {
            match self.dtype {
                DType::F16 if self.suits_slices::<T>() => self.runs(block.cast(), |half, wide| narrow_f16(wide, half)),
                DType::BF16 if self.suits_slices::<T>() => {
                    self.runs(block.cast(), |half, wide| instructions.run(NarrowBf16(wide, half)));
                }
                DType::F16 => {
                    self.each(block, |to: *mut f16, from| to.write(f16::from_f32(from.read().to_f64() as f32)))
                }
                DType::BF16 => {
                    self.each(block, |to: *mut bf16, from| to.write(bf16::from_f32(from.read().to_f64() as f32)));
                }
                DType::F32 => self.each(block, |to: *mut f32, from| to.write(from.read().to_f64() as f32)),
                _ => self.each(block, |to: *mut f64, from| to.write(from.read().to_f64())),
            }
        }
    }

    fn suits_slices<T: Compute>(&self) -> bool {
        T::DTYPE == DType::F32 && self.has_contiguous_rows()
    }

    /// Pairs each contiguous run of halves with its place in the block.
    unsafe fn runs(self, block: *mut f32, visit: impl Fn(*mut [u16], *mut [f32])) {
        let (runs, length) =
            if self.is_contiguous() { (1, self.rows * self.columns) } else { (self.rows, self.columns) };
        for run in 0..runs {
            // SAFETY: passed on to the caller.
            let (half, wide) =
                unsafe { (self.start.cast::<u16>().add(run * self.row_stride), block.add(run * length)) };
            visit(std::ptr::slice_from_raw_parts_mut(half, length), std::ptr::slice_from_raw_parts_mut(wide, length));
        }
    }

    /// Pairs each element with its place in the block, walking the tile in the order that it is stored.
    #[inline(always)]
    unsafe fn each<E, T>(self, block: *mut T, visit: impl Fn(*mut E, *mut T)) {
        let Self { rows, columns, row_stride, column_stride, .. } = self;
        let start = self.start.cast::<E>();
        // SAFETY: passed on to the caller.
        let visit = |row: usize, column: usize, offset: usize| unsafe {
            visit(start.add(offset), block.add(row * columns + column));
        };
        if column_stride == 1 {
            (0..rows).for_each(|row| (0..columns).for_each(|column| visit(row, column, row * row_stride + column)));
        } else if column_stride == 0 {
            (0..rows).for_each(|row| (0..columns).for_each(|column| visit(row, column, row * row_stride)));
        } else if rows > 1 && row_stride < column_stride {
            for column in 0..columns {
                (0..rows).for_each(|row| visit(row, column, row * row_stride + column * column_stride));
            }
        } else {
            for row in 0..rows {
                (0..columns).for_each(|column| visit(row, column, row * row_stride + column * column_stride));
            }
        }
    }
}

// The conversions below take two live, disjoint runs of one length. Plain loops are enough for the compiler to
// vectorise them.

struct WidenBf16(*const [u16], *mut [f32]);

impl Vectorised for WidenBf16 {
    #[inline(always)]
    fn run<V: SingleVector>(self) {
        // SAFETY: see above.
        for (half, wide) in unsafe { (*self.0).iter().zip(&mut *self.1) } {
            *wide = f32::from_bits(u32::from(*half) << 16);
        }
    }
}

struct NarrowBf16(*const [f32], *mut [u16]);

impl Vectorised for NarrowBf16 {
    #[inline(always)]
    fn run<V: SingleVector>(self) {
        // SAFETY: see above.
        for (wide, half) in unsafe { (*self.0).iter().zip(&mut *self.1) } {
            let bits = wide.to_bits();
            let rounded = if wide.is_nan() { bits | 1 << 22 } else { bits + 0x7fff + (bits >> 16 & 1) };
            *half = (rounded >> 16) as u16;
        }
    }
}

unsafe fn widen_f16(half: *const [u16], wide: *mut [f32]) {
    // SAFETY: see above.
    let (half, wide) = unsafe { (slice::from_raw_parts(half.cast::<f16>(), half.len()), &mut *wide) };
    let done = f16c::widen(half, wide);
    half[done..].convert_to_f32_slice(&mut wide[done..]);
}

unsafe fn narrow_f16(wide: *const [f32], half: *mut [u16]) {
    // SAFETY: see above.
    let (half, wide) = unsafe { (slice::from_raw_parts_mut(half.cast::<f16>(), half.len()), &*wide) };
    let done = f16c::narrow(wide, half);
    half[done..].convert_from_f32_slice(&wide[done..]);
}

/// On x86 `half` makes a call for every eight values. These convert what they can, and return how many.
#[cfg(target_arch = "x86_64")]
mod f16c {
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

    use bytemuck::cast;
    use half::f16;

    pub fn widen(half: &[f16], wide: &mut [f32]) -> usize {
        #[target_feature(enable = "avx,f16c")]
        fn convert(half: &[[f16; 8]], wide: &mut [[f32; 8]]) -> usize {
            for (half, wide) in half.iter().zip(wide) {
                *wide = cast(_mm256_cvtph_ps(cast(*half)));
            }
            8 * half.len()
        }
        // SAFETY: the CPU has the feature.
        if is_x86_feature_detected!("f16c") {
            unsafe { convert(half.as_chunks().0, wide.as_chunks_mut().0) }
        } else {
            0
        }
    }

    pub fn narrow(wide: &[f32], half: &mut [f16]) -> usize {
        #[target_feature(enable = "avx,f16c")]
        fn convert(wide: &[[f32; 8]], half: &mut [[f16; 8]]) -> usize {
            for (wide, half) in wide.iter().zip(half) {
                *half = cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(*wide)));
            }
            8 * wide.len()
        }
        // SAFETY: the CPU has the feature.
        if is_x86_feature_detected!("f16c") {
            unsafe { convert(wide.as_chunks().0, half.as_chunks_mut().0) }
        } else {
            0
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod f16c {
    pub fn widen(_: &[half::f16], _: &mut [f32]) -> usize {
        0
    }

    pub fn narrow(_: &[f32], _: &mut [half::f16]) -> usize {
        0
    }
}

/// One block for each operand of a worker, allocated when first needed.
pub struct Scratch<T> {
    blocks: [Vec<T>; MAX_OPERANDS],
}

impl<T: Compute> Scratch<T> {
    pub fn new() -> Self {
        Self { blocks: Default::default() }
    }

    /// Room for `length` values, starting on a cache line.
    pub fn block(&mut self, operand: usize, length: usize) -> *mut T {
        const CACHE_LINE: usize = 64;
        let block = &mut self.blocks[operand];
        block.reserve(length + CACHE_LINE);
        block.as_mut_ptr().map_addr(|address| address.next_multiple_of(CACHE_LINE))
    }
}
