//! Moves strided or half-precision data to and from small dense blocks that the loops can run over.

use std::mem::MaybeUninit;
use std::ops::{Add, Div, Range};
use std::slice;

use bytemuck::Pod;
use candle_core::DType;
use half::{bf16, f16};

use super::halves::{NarrowBf16, NarrowF16, WidenBf16, WidenF16};
use super::loops::Span;
use super::memory::CACHE_LINE;
use super::simd::InstructionSet;
use super::vector::{F32Vector, Vectorised};
use crate::backend::signature::{MAX_OPERANDS, MAX_OPTIONS};

/// So many floats after each row of a block keep the rows out of each other's cache sets.
pub const PADDING: usize = 16;

/// A rectangle of one operand.
#[derive(Clone, Copy, PartialEq)]
pub struct Tile {
    pub start: *mut u8,
    pub dtype: DType,
    pub rows: usize,
    pub columns: usize,
    pub row_stride: usize,
    pub column_stride: usize,
}

/// A type that the loops compute in.
pub trait Compute:
    Pod + Default + From<f32> + Add<Output = Self> + Div<Output = Self> + PartialOrd + Send + Sync
{
    const DTYPE: DType;

    fn from_f64(value: f64) -> Self;
    fn from_i64(value: i64) -> Self;
    fn to_f64(self) -> f64;

    /// A span with these options, whose operands have no addresses yet.
    #[inline(always)]
    fn span(given: &[f64], operand_count: usize, instructions: InstructionSet) -> Span<Self> {
        let mut options = [Self::default(); MAX_OPTIONS];
        options.iter_mut().zip(given).for_each(|(option, &value)| *option = Self::from_f64(value));
        Span {
            instructions,
            dtypes: [Self::DTYPE; MAX_OPERANDS],
            table: None,
            options,
            operands: [std::ptr::null_mut(); MAX_OPERANDS],
            operand_count,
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

    fn from_i64(value: i64) -> Self {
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

    fn from_i64(value: i64) -> Self {
        value as f64
    }

    fn to_f64(self) -> f64 {
        self
    }
}

impl Tile {
    /// `length` contiguous elements.
    pub fn run(start: *mut u8, dtype: DType, length: usize) -> Self {
        Self { start, dtype, rows: 1, columns: length, row_stride: length, column_stride: 1 }
    }

    /// The same rectangle, `offset` elements further on.
    pub fn moved_by(self, offset: usize) -> Self {
        Self { start: self.start.wrapping_add(offset * self.dtype.size_in_bytes()), ..self }
    }

    pub fn with_rows(self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.rows);
        Self { rows: rows.len(), ..self.moved_by(rows.start * self.row_stride) }
    }

    pub fn with_columns(self, columns: Range<usize>) -> Self {
        self.transposed().with_rows(columns).transposed()
    }

    pub fn transposed(self) -> Self {
        let Self { rows, columns, row_stride, column_stride, .. } = self;
        Self { rows: columns, columns: rows, row_stride: column_stride, column_stride: row_stride, ..self }
    }

    pub fn has_contiguous_rows(&self) -> bool {
        self.column_stride == 1 || self.columns == 1
    }

    pub fn is_contiguous(&self) -> bool {
        self.has_contiguous_rows() && (self.row_stride == self.columns || self.rows == 1)
    }

    /// Whether one row, whose loads would straddle cache lines, is read often enough to pay for an aligned copy.
    pub fn repeats_a_misaligned_row(&self) -> bool {
        const FEWEST_ROWS: usize = 16;
        self.row_stride == 0 && self.rows >= FEWEST_ROWS && !self.start.addr().is_multiple_of(CACHE_LINE)
    }

    /// The tile without the repeats of a row, as in a weight.
    pub fn distinct_rows(self) -> Self {
        if self.row_stride == 0 { self.with_rows(0..1) } else { self }
    }

    /// Copies the tile to `block`, row after row.
    ///
    /// # Safety
    /// The tile must be readable, and `block` must have room for it.
    pub unsafe fn gather<T: Compute>(self, block: *mut T, instructions: InstructionSet) {
        if self.column_stride == 0 && self.columns > 1 {
            // SAFETY: passed on to the caller.
            return unsafe { self.gather_repeated(block, instructions) };
        }
        // SAFETY: passed on to the caller. Each arm names the tile's own element type.
        unsafe {
            match self.dtype {
                DType::F16 if self.suits_slices::<T>() => {
                    self.gather_runs(block.cast(), |half, wide| instructions.run(WidenF16(half, wide)));
                }
                DType::BF16 if self.suits_slices::<T>() => {
                    self.gather_runs(block.cast(), |half, wide| instructions.run(WidenBf16(half, wide)));
                }
                _ if self.suits_transposition::<T>() => {
                    self.gather_transposed(block.cast(), self.columns, instructions)
                }
                DType::F16 => self.each(block, |from: *mut f16, to| to.write(from.read().to_f32().into())),
                DType::BF16 => self.each(block, |from: *mut bf16, to| to.write(from.read().to_f32().into())),
                DType::F32 if self.suits_slices::<T>() && self.columns >= CACHE_LINE / size_of::<f32>() => {
                    self.gather_runs(block.cast(), |from, to| _ = to.write_copy_of_slice(from));
                }
                DType::F32 => self.each(block, |from: *mut f32, to| to.write(from.read().into())),
                DType::F64 => self.each(block, |from: *mut f64, to| to.write(T::from_f64(from.read()))),
                DType::U8 => self.each(block, |from: *mut u8, to| to.write(T::from_i64(from.read().into()))),
                DType::I16 => self.each(block, |from: *mut i16, to| to.write(T::from_i64(from.read().into()))),
                DType::U32 => self.each(block, |from: *mut u32, to| to.write(T::from_i64(from.read().into()))),
                DType::I32 => self.each(block, |from: *mut i32, to| to.write(T::from_i64(from.read().into()))),
                DType::I64 => self.each(block, |from: *mut i64, to| to.write(T::from_i64(from.read()))),
                other => unreachable!("a launch refuses {other:?}"),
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
                DType::F16 if self.suits_slices::<T>() => {
                    self.scatter_runs(block.cast(), |wide, half| instructions.run(NarrowF16(wide, half)));
                }
                DType::BF16 if self.suits_slices::<T>() => {
                    self.scatter_runs(block.cast(), |wide, half| instructions.run(NarrowBf16(wide, half)));
                }
                _ if self.suits_transposition::<T>() => {
                    self.scatter_transposed(block.cast(), self.columns, instructions)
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

    /// Each row is one value. They are gathered at the block's start, and spread out from the last.
    unsafe fn gather_repeated<T: Compute>(self, block: *mut T, instructions: InstructionSet) {
        // SAFETY: passed on to the caller.
        unsafe {
            self.with_columns(0..1).gather(block, instructions);
            instructions.run(Spread(
                slice::from_raw_parts_mut(block.cast::<MaybeUninit<T>>(), self.rows * self.columns),
                self.columns,
            ));
        }
    }

    fn suits_slices<T: Compute>(&self) -> bool {
        T::DTYPE == DType::F32 && self.has_contiguous_rows()
    }

    /// Each contiguous run's offset in the tile, its offset in the block, and its length.
    fn runs(self) -> impl Iterator<Item = (usize, usize, usize)> {
        let count = if self.is_contiguous() { 1 } else { self.rows };
        let length = self.rows * self.columns / count;
        (0..count).map(move |run| (run * self.row_stride, run * length, length))
    }

    unsafe fn gather_runs<H>(self, block: *mut f32, widen: impl Fn(&[H], &mut [MaybeUninit<f32>])) {
        for (in_tile, in_block, length) in self.runs() {
            // SAFETY: passed on to the caller.
            unsafe {
                let halves = slice::from_raw_parts(self.start.cast::<H>().add(in_tile), length);
                widen(halves, slice::from_raw_parts_mut(block.add(in_block).cast(), length));
            }
        }
    }

    unsafe fn scatter_runs<H>(self, block: *mut f32, narrow: impl Fn(&[f32], &mut [MaybeUninit<H>])) {
        for (in_tile, in_block, length) in self.runs() {
            // SAFETY: passed on to the caller.
            unsafe {
                let halves = slice::from_raw_parts_mut(self.start.cast::<H>().add(in_tile).cast(), length);
                narrow(slice::from_raw_parts(block.add(in_block), length), halves);
            }
        }
    }

    /// Pairs each element with its place in the block, walking the tile in the order that it is stored.
    #[inline(always)]
    unsafe fn each<E, T>(self, block: *mut T, visit: impl Fn(*mut E, *mut T)) {
        let Self { rows, columns, row_stride, column_stride, .. } = self;
        let start = self.start.cast::<E>();
        // SAFETY: passed on to the caller. What a closure only borrowed, it would load again after each store.
        let visit = move |row: usize, column: usize, offset: usize| unsafe {
            visit(start.add(offset), block.add(row * columns + column));
        };
        if column_stride == 1 {
            for row in 0..rows {
                for column in 0..columns {
                    visit(row, column, row * row_stride + column);
                }
            }
        } else if rows > 1 && row_stride < column_stride {
            for column in 0..columns {
                for row in 0..rows {
                    visit(row, column, row * row_stride + column * column_stride);
                }
            }
        } else {
            for row in 0..rows {
                for column in 0..columns {
                    visit(row, column, row * row_stride + column * column_stride);
                }
            }
        }
    }
}

/// Fills each row of a block, of this length, with one of the values at its start.
struct Spread<'a, T>(&'a mut [MaybeUninit<T>], usize);

impl<T: Copy> Vectorised for Spread<'_, T> {
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        const PIECE: usize = 16;
        let Self(block, columns) = self;
        for row in (0..block.len() / columns).rev() {
            let value = block[row];
            let row = &mut block[row * columns..][..columns];
            // The last piece overlaps the one before, which spares the row a tail.
            match row.last_chunk_mut::<PIECE>() {
                Some(last) => *last = [value; PIECE],
                None => row.fill(value),
            }
            row.as_chunks_mut().0.fill([value; PIECE]);
        }
    }
}

/// One block for each operand of a worker, allocated when first needed.
pub struct Scratch<T> {
    blocks: Vec<Vec<T>>,
}

impl<T: Compute> Scratch<T> {
    pub fn new() -> Self {
        Self { blocks: Vec::new() }
    }

    fn vector(&mut self, operand: usize) -> &mut Vec<T> {
        if self.blocks.is_empty() {
            self.blocks.resize_with(MAX_OPERANDS, Vec::new);
        }
        &mut self.blocks[operand]
    }

    /// `length` values that start on a cache line, and hold whatever an earlier call left there.
    pub fn values(&mut self, length: usize) -> &mut [T] {
        let block = self.vector(0);
        block.resize(block.len().max(length + CACHE_LINE), T::default());
        let lead = block.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<T>();
        &mut block[lead..lead + length]
    }

    /// Room for `length` values, starting on a cache line.
    pub fn block(&mut self, operand: usize, length: usize) -> *mut T {
        let block = self.vector(operand);
        block.reserve(length + CACHE_LINE);
        block.as_mut_ptr().map_addr(|address| address.next_multiple_of(CACHE_LINE))
    }
}
