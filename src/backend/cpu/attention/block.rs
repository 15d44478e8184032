//! Small dense matrices that stay in the caches, and their products.

use std::ops::Range;

use crate::backend::cpu::draws::OVERRUN;
use crate::backend::cpu::memory::CACHE_LINE;
use crate::backend::cpu::microkernel::{Product, Start, Steps};
use crate::backend::cpu::simd::InstructionSet;
use crate::backend::cpu::stage::Tile;
use crate::backend::cpu::transpose::Transposition;

/// A row-major matrix that starts on a cache line. Whole vectors may reach past its end, by up to [`OVERRUN`].
#[derive(Default)]
pub struct Block {
    room: Vec<f32>,
    start: usize,
    pub rows: usize,
    pub columns: usize,
}

impl Block {
    /// The values are whatever was there.
    pub fn resize(&mut self, rows: usize, columns: usize) -> &mut [f32] {
        let length = rows * columns + OVERRUN + CACHE_LINE;
        if self.room.len() < length {
            self.room = vec![0.0; length];
            self.start = self.room.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<f32>();
        }
        self.rows = rows;
        self.columns = columns;
        self.values_mut()
    }

    pub fn values(&self) -> &[f32] {
        &self.room[self.start..][..self.rows * self.columns]
    }

    pub fn values_mut(&mut self) -> &mut [f32] {
        self.rows_mut(0..self.rows)
    }

    pub fn rows_mut(&mut self, rows: Range<usize>) -> &mut [f32] {
        &mut self.room[self.start..][rows.start * self.columns..rows.end * self.columns]
    }

    /// The first value's address, which also reaches the room past the end.
    pub fn as_mut_ptr(&mut self) -> *mut f32 {
        self.room[self.start..].as_mut_ptr()
    }

    /// # Safety
    /// The tile must be readable.
    pub unsafe fn load(&mut self, tile: Tile, instructions: InstructionSet) {
        // SAFETY: passed on to the caller, and the block has the tile's size.
        unsafe { tile.gather(self.resize(tile.rows, tile.columns).as_mut_ptr(), instructions) };
    }

    /// # Safety
    /// The tile must be writable, and have the block's shape and contiguous rows of f32.
    pub unsafe fn add_to(&self, tile: Tile) {
        for (index, row) in self.values().chunks(self.columns).enumerate() {
            // SAFETY: passed on to the caller.
            let sums = unsafe {
                std::slice::from_raw_parts_mut(tile.moved_by(index * tile.row_stride).start.cast::<f32>(), row.len())
            };
            sums.iter_mut().zip(row).for_each(|(sum, term)| *sum += term);
        }
    }

    /// Makes this the transpose of `other`.
    pub fn transpose(&mut self, other: &Self, instructions: InstructionSet) {
        let to = self.resize(other.columns, other.rows).as_mut_ptr();
        let from = other.values().as_ptr();
        let (rows, columns) = (self.rows, self.columns);
        // SAFETY: both blocks have that many values.
        unsafe {
            Transposition { from, from_stride: rows, to, to_stride: columns, rows, columns }.gather(instructions)
        };
    }

    pub fn scale(&mut self, factor: f32) {
        self.values_mut().iter_mut().for_each(|value| *value *= factor);
    }

    pub fn whole(&self) -> View<'_> {
        self.with_rows(0..self.rows)
    }

    pub fn with_rows(&self, rows: Range<usize>) -> View<'_> {
        View {
            values: &self.values()[rows.start * self.columns..rows.end * self.columns],
            rows: Steps { count: rows.len(), stride: self.columns },
            columns: Steps { count: self.columns, stride: 1 },
        }
    }
}

/// Some rows of a block, or their transpose.
#[derive(Clone, Copy)]
pub struct View<'a> {
    values: &'a [f32],
    rows: Steps,
    columns: Steps,
}

impl View<'_> {
    pub fn transposed(self) -> Self {
        Self { rows: self.columns, columns: self.rows, ..self }
    }

    /// `output = self · right + start`
    pub fn multiply(self, right: &Block, start: Start, output: &mut [f32], instructions: InstructionSet) {
        assert!(self.columns.count == right.rows && output.len() == self.rows.count * right.columns);
        let width = instructions.strip_width();
        for first in (0..right.columns).step_by(width) {
            let columns = first..right.columns.min(first + width);
            instructions.run(Product {
                left: self.values.as_ptr(),
                rows: self.rows,
                terms: self.columns,
                strip: right.room[right.start + first..].as_ptr(),
                strip_stride: right.columns,
                columns: columns.len(),
                start: start.of_columns(columns),
                output: output[first..].as_mut_ptr(),
                output_rows: Steps { count: self.rows.count, stride: right.columns },
            });
        }
    }
}
