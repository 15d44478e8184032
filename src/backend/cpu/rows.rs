//! Runs a row kernel, a band of rows at a time.

use std::ops::Range;

use candle_core::{DType, Result};

use super::loops::{Loop, Span};
use super::memory::Buffers;
use super::simd::InstructionSet;
use super::stage::{Compute, PADDING, Scratch, Tile};
use super::threads;
use crate::backend::geometry::Role;
use crate::backend::job::{Job, RowGroups};
use crate::backend::signature::MAX_OPERANDS;

/// Unless one row is longer.
const ELEMENTS_IN_A_BAND: usize = 4096;
/// The same where rows are strided, so that neighbouring rows share the cache lines that they fetch.
const ELEMENTS_IN_A_STRIDED_BAND: usize = 1 << 19;
const ROWS_IN_A_CACHE_LINE: usize = 16;
const MOST_ROWS_IN_A_STRIDED_BAND: usize = 128;
const PARALLEL_FROM: usize = 16384;

pub fn run<T: Compute>(job: &Job, buffers: &Buffers, body: Loop<T>) -> Result<()> {
    let geometry = &job.geometry;
    let rows = geometry.rows();
    let columns = geometry.columns();
    let plane = geometry.rows_per_plane();
    let instructions = InstructionSet::current()?;
    let strided = geometry.operands.iter().any(|operand| operand.column_stride() > 1);
    // Only blocks of f32 are padded, and without that a taller band is slower.
    let tallest = if T::DTYPE == DType::F32 { MOST_ROWS_IN_A_STRIDED_BAND } else { ROWS_IN_A_CACHE_LINE };
    let most_strided_rows = rows.div_ceil(threads::count()).clamp(ROWS_IN_A_CACHE_LINE, tallest);
    let fewest_rows = if strided { (ELEMENTS_IN_A_STRIDED_BAND / columns).clamp(1, most_strided_rows) } else { 1 };
    let height = (ELEMENTS_IN_A_BAND / columns).max(fewest_rows);
    let is_sums = |index: &usize| geometry.operands[*index].role == Role::ColumnSums;
    let sums = || (0..geometry.operands.len()).filter(is_sums);
    let has_sums = sums().next().is_some();
    let groups = if has_sums { job.groups } else { RowGroups { rows_per_group: height, rows_per_run: rows } };

    threads::parallel_for(job.name, groups.count(rows), rows * columns >= PARALLEL_FROM, &|tasks| {
        let mut scratch = Scratch::<T>::new();
        for group in tasks {
            // The sums accumulate in aligned scratch, since a store that straddles cache lines is slow to read back.
            for index in sums() {
                // SAFETY: the block has that length.
                unsafe { scratch.block(index, columns).write_bytes(0, columns) };
            }
            let Range { start: mut row, end } = groups.rows_of(group);
            while row < end {
                let count = height.min(end - row).min(plane - row % plane);
                // SAFETY: `Buffers` checked the bounds, and each row belongs to one task.
                unsafe { run_band(job, buffers, body, instructions, &mut scratch, row..row + count) };
                row += count;
            }
            for index in sums() {
                let dtype = geometry.operands[index].dtype;
                let of_group = Tile::run(buffers.address(index, dtype, group * columns), dtype, columns);
                // SAFETY: the launch allocated one row of sums for each group, which belongs to one task.
                unsafe { of_group.scatter(scratch.block(index, columns), instructions) };
            }
        }
    })
}

/// # Safety
/// The rows must lie within one plane, and no other thread may have them. The block of each column sum must hold
/// the group's sums so far.
unsafe fn run_band<T: Compute>(
    job: &Job,
    buffers: &Buffers,
    body: Loop<T>,
    instructions: InstructionSet,
    scratch: &mut Scratch<T>,
    rows: Range<usize>,
) {
    let geometry = &job.geometry;
    let columns = geometry.columns();
    let mut band = Band::<T>::new(job, instructions, rows.len(), columns);
    for (index, operand) in geometry.operands.iter().enumerate() {
        let dtype = operand.dtype;
        let row_stride = operand.row_stride();
        if operand.role == Role::ColumnSums {
            band.span.operands[index] = scratch.block(index, columns);
            continue;
        }
        let tile = Tile {
            start: buffers.address(index, dtype, geometry.row_offset(operand, rows.start)),
            dtype,
            rows: rows.len(),
            columns: if operand.role == Role::RowResult { 1 } else { columns },
            row_stride,
            column_stride: operand.column_stride(),
        };
        // SAFETY: the tile is in bounds.
        unsafe { band.set_operand(index, operand.role, tile, scratch) };
    }
    // SAFETY: every operand is set, and the rows are this thread's.
    unsafe { band.run(body) };
}

/// One call of a loop. The operands that it can't take where they lie go through scratch blocks.
pub struct Band<T> {
    span: Span<T>,
    staged_outputs: [Option<Tile>; MAX_OPERANDS],
}

impl<T: Compute> Band<T> {
    pub fn new(job: &Job, instructions: InstructionSet, rows: usize, columns: usize) -> Self {
        let span = Span { rows, columns, ..T::span(&job.options, job.geometry.operands.len(), instructions) };
        Self { span, staged_outputs: [None; MAX_OPERANDS] }
    }

    /// # Safety
    /// The tile must be in bounds.
    pub unsafe fn set_operand(&mut self, index: usize, role: Role, tile: Tile, scratch: &mut Scratch<T>) {
        let span = &mut self.span;
        if tile.dtype == T::DTYPE && tile.has_contiguous_rows() && !tile.repeats_a_misaligned_row() {
            span.operands[index] = tile.start.cast();
            span.row_strides[index] = tile.row_stride;
            return;
        }
        let tile = tile.distinct_rows();
        let is_transposed = tile.suits_transposition::<T>();
        let pitch = if is_transposed { tile.columns + PADDING } else { tile.columns };
        let block = scratch.block(index, tile.rows * pitch);
        span.operands[index] = block;
        span.row_strides[index] = if tile.row_stride == 0 { 0 } else { pitch };
        // SAFETY: passed on to the caller, and the block has room for the tile.
        unsafe {
            match role {
                Role::Input if is_transposed => tile.gather_transposed(block.cast(), pitch, span.instructions),
                Role::Input => tile.gather(block, span.instructions),
                _ => self.staged_outputs[index] = Some(tile),
            }
        }
    }

    /// # Safety
    /// Every operand must be set as `body` takes it, with its scratch block intact, and no other thread may have the
    /// outputs.
    pub unsafe fn run(&self, body: Loop<T>) {
        // SAFETY: passed on to the caller.
        unsafe {
            body(&self.span);
            let Span { operands, row_strides, instructions, .. } = self.span;
            for ((tile, block), pitch) in self.staged_outputs.iter().zip(operands).zip(row_strides) {
                match tile {
                    Some(tile) if tile.suits_transposition::<T>() => {
                        tile.scatter_transposed(block.cast(), pitch, instructions)
                    }
                    Some(tile) => tile.scatter(block, instructions),
                    None => {}
                }
            }
        }
    }
}
