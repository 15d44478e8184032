//! Runs a row kernel, a band of rows at a time.

use std::ops::Range;

use candle_core::Result;

use super::loops::Loop;
use super::memory::Buffers;
use super::passes::additions_in_a_row;
use super::simd::InstructionSet;
use super::stage::{Compute, Scratch, Tile};
use super::threads;
use crate::backend::geometry::Role;
use crate::backend::job::{Job, RowGroups};
use crate::backend::signature::MAX_OPERANDS;

/// The elements in a band, unless one row is longer.
const BAND: usize = 4096;
/// The same where rows are strided, so that neighbouring rows share the cache lines that they fetch.
const STRIDED_BAND: usize = 65536;
const PARALLEL_FROM: usize = 16384;

pub fn run<T: Compute>(job: &Job, buffers: &Buffers, body: Loop<T>) -> Result<()> {
    let geometry = &job.geometry;
    let rows = geometry.rows();
    let columns = geometry.columns();
    let plane = geometry.rows_per_plane();
    let instructions = InstructionSet::current()?;
    job.count_launch(additions_in_a_row(columns));
    let strided = geometry.operands.iter().any(|operand| operand.column_stride() > 1);
    let fewest_rows = if strided { (STRIDED_BAND / columns).clamp(1, 16) } else { 1 };
    let height = (BAND / columns).max(fewest_rows);
    let has_sums = geometry.operands.iter().any(|operand| operand.role == Role::ColumnSums);
    let groups = if has_sums { job.groups } else { RowGroups { rows_per_group: height, rows_per_run: rows } };

    threads::spread(job.name, groups.count(rows), rows * columns >= PARALLEL_FROM, &|tasks| {
        let mut scratch = Scratch::new();
        for group in tasks {
            let Range { start: mut row, end } = groups.rows_of(group);
            while row < end {
                let count = height.min(end - row).min(plane - row % plane);
                // SAFETY: `Buffers` checked the bounds, and each row and group belongs to one task.
                unsafe { band(job, buffers, body, instructions, &mut scratch, group, row..row + count) };
                row += count;
            }
        }
    })
}

/// # Safety
/// The rows must lie within one plane and within `group`, and no other thread may have that group.
unsafe fn band<T: Compute>(
    job: &Job,
    buffers: &Buffers,
    body: Loop<T>,
    instructions: InstructionSet,
    scratch: &mut Scratch<T>,
    group: usize,
    rows: Range<usize>,
) {
    let geometry = &job.geometry;
    let columns = geometry.columns();
    let mut span = T::span(job, instructions);
    span.rows = rows.len();
    span.columns = columns;
    let mut staged_outputs = [None; MAX_OPERANDS];
    for (index, operand) in geometry.operands.iter().enumerate() {
        let dtype = operand.dtype;
        let row_stride = operand.row_stride();
        if operand.role == Role::ColumnSums {
            span.operands[index] = buffers.address(index, dtype, group * columns).cast();
            if rows.start == job.groups.rows_of(group).start {
                // SAFETY: the launch allocated one row of sums for each group.
                unsafe { span.operands[index].write_bytes(0, columns) };
            }
            continue;
        }
        let tile = Tile {
            start: buffers.address(index, dtype, geometry.row_offset(operand, rows.start)),
            dtype,
            // A weight is the same for every row.
            rows: if row_stride == 0 { 1 } else { rows.len() },
            columns: if operand.role == Role::RowResult { 1 } else { columns },
            row_stride,
            column_stride: operand.column_stride(),
        };
        if dtype == T::DTYPE && tile.has_contiguous_rows() {
            span.operands[index] = tile.start.cast();
            span.row_strides[index] = row_stride;
            continue;
        }
        span.operands[index] = scratch.block(index, tile.rows * tile.columns);
        span.row_strides[index] = if row_stride == 0 { 0 } else { tile.columns };
        if operand.role == Role::Input {
            // SAFETY: the tile is in bounds and the block is its size.
            unsafe { tile.gather(span.operands[index], instructions) };
        } else {
            staged_outputs[index] = Some(tile);
        }
    }
    // SAFETY: every operand now has contiguous rows of `T`.
    unsafe {
        body(&span);
        for (tile, block) in staged_outputs.iter().zip(span.operands) {
            if let Some(tile) = tile {
                tile.scatter(block, instructions);
            }
        }
    }
}
