//! Runs an elementwise kernel, tile by tile.

use std::ops::Range;

use candle_core::{DType, Result};

use super::body::Body;
use super::loops::{Loop, Loops, Span};
use super::memory::{Buffers, CACHE_LINE};
use super::simd::InstructionSet;
use super::stage::{Compute, Tile};
use super::threads;
use super::worker::{STAGED_TILE, Worker, input_count, run_rows, stays_in_rows};
use crate::backend::geometry::{Geometry, Operand};
use crate::backend::job::Job;
use crate::tensor::is_half;

/// The elements in a tile that is used where it lies.
const DIRECT_TILE: usize = 8192;
/// The rows and columns of a tile, as the output lies, if some operand is transposed.
const TRANSPOSED_TILE: (usize, usize) = (64, 128);
/// Below this many elements, waking the other threads costs more than it saves.
const PARALLEL_FROM: usize = 32768;

pub fn run_in_f32(job: &Job, buffers: &Buffers, loops: &Loops, instructions: InstructionSet) -> Result<()> {
    let geometry = &job.geometry;
    if let Some(mixed) = loops.mixed.filter(|_| instructions.is_simd() && is_one_row_of_floats(geometry)) {
        // SAFETY: that loop takes any of these dtypes.
        return unsafe { run_as_one_row(job, buffers, Body::plain(mixed), instructions) };
    }
    let dtype = geometry.operands[0].dtype;
    let is_direct = has_long_rows(geometry) && lies_as(geometry, dtype);
    let direct = if is_direct { Body::direct(loops, dtype, instructions) } else { None };
    run(job, buffers, direct.unwrap_or(Body::plain(loops.in_f32)), instructions)
}

pub fn run<T: Compute>(job: &Job, buffers: &Buffers, body: Body<T>, instructions: InstructionSet) -> Result<()> {
    let geometry = &job.geometry;
    let is_direct = lies_as(geometry, body.dtype) && !job.random;
    if is_direct && geometry.rows() == 1 {
        // SAFETY: the operands have the body's dtype.
        return unsafe { run_as_one_row(job, buffers, body, instructions) };
    }
    let (height, width) = tile_shape(geometry, is_direct);
    let plane = geometry.rows_per_plane();
    let columns = geometry.columns();
    let shift = misalignment(geometry, buffers);
    let bands_per_plane = plane.div_ceil(height);
    let tiles_per_band = columns.div_ceil(width);

    let tasks = geometry.rows() / plane * bands_per_plane * tiles_per_band;
    threads::parallel_for(job.name, tasks, geometry.rows() * columns >= PARALLEL_FROM, &|tasks| {
        let span = body.span(&job.options, geometry.operands.len(), instructions);
        let mut worker = Worker::new(job, body.run, span);
        for task in tasks {
            let band = task / tiles_per_band;
            let tile = columns_of_tile(task % tiles_per_band, width, shift, columns);
            let row_in_plane = band % bands_per_plane * height;
            let row = band / bands_per_plane * plane + row_in_plane;
            let rows = height.min(plane - row_in_plane);
            if job.random {
                worker.draw(row, tile.start, rows, tile.len());
            }
            let tile_of = |index, operand: &Operand| {
                let Operand { dtype, .. } = *operand;
                let (row_stride, column_stride) = (operand.row_stride(), operand.column_stride());
                let start =
                    buffers.address(index, dtype, geometry.row_offset(operand, row) + tile.start * column_stride);
                Tile { start, dtype, rows, columns: tile.len(), row_stride, column_stride }
            };
            // SAFETY: `Buffers` checked the bounds, and each tile belongs to one task.
            unsafe { worker.run([rows, tile.len()], tile_of) };
        }
    })
}

/// # Safety
/// The job must be one contiguous row without draws, and `body` must take its operands' dtypes.
#[inline(always)]
unsafe fn run_as_one_row<T: Compute>(
    job: &Job,
    buffers: &Buffers,
    body: Body<T>,
    instructions: InstructionSet,
) -> Result<()> {
    let geometry = &job.geometry;
    let mut span = body.span(&job.options, geometry.operands.len(), instructions);
    for (index, operand) in geometry.operands.iter().enumerate() {
        span.operands[index] = buffers.address(index, operand.dtype, operand.offset).cast();
        span.dtypes[index] = operand.dtype;
    }
    // SAFETY: `Buffers` checked the bounds.
    unsafe { run_row(job.name, body.run, &mut span, geometry.columns(), input_count(geometry)) }
}

/// Runs the loop over one row, where it lies. The span's first operands are the `inputs`, and the rest its outputs.
///
/// # Safety
/// The operands must point to `length` contiguous elements of the span's dtypes, which no other thread has.
#[inline(always)]
pub unsafe fn run_row<T: Compute>(
    name: &str,
    body: Loop<T>,
    span: &mut Span<T>,
    length: usize,
    inputs: usize,
) -> Result<()> {
    if length < PARALLEL_FROM {
        // SAFETY: passed on to the caller.
        return threads::catching(name, || unsafe { run_rows(body, span, [1, length], inputs, false) });
    }
    let last = span.operand_count - 1;
    let shift = past_a_cache_line(span.operands[last].cast(), span.dtypes[last]);
    let row = SharedSpan(*span);
    // The closure owns what it reads. Each reference would be another cache line for the other cores to wait for.
    threads::parallel_for(name, length.div_ceil(DIRECT_TILE), true, &move |tiles| {
        for tile in tiles.map(|tile| columns_of_tile(tile, DIRECT_TILE, shift, length)) {
            // SAFETY: the tile is within the row, and belongs to one task.
            unsafe { run_rows(body, &mut row.starting_at(tile.start), [1, tile.len()], inputs, false) };
        }
    })
}

struct SharedSpan<T>(Span<T>);

// SAFETY: it is only addresses, and `run_row` gives each element to one thread.
unsafe impl<T> Sync for SharedSpan<T> {}

impl<T: Compute> SharedSpan<T> {
    fn starting_at(&self, column: usize) -> Span<T> {
        let mut span = self.0;
        for (operand, dtype) in span.operands.iter_mut().zip(span.dtypes).take(span.operand_count) {
            *operand = operand.wrapping_byte_add(column * dtype.size_in_bytes());
        }
        span
    }
}

/// The cuts between tiles of `width` are moved back by `shift`.
fn columns_of_tile(tile: usize, width: usize, shift: usize, columns: usize) -> Range<usize> {
    let cut = |at: usize| if at >= columns { columns } else { at.saturating_sub(shift) };
    cut(tile * width)..cut((tile + 1) * width)
}

/// One long row is cut where the output's cache lines start, so that no store straddles two. This is the number of
/// elements by which the cuts move.
fn misalignment(geometry: &Geometry, buffers: &Buffers) -> usize {
    if geometry.rows() > 1 || geometry.columns() < PARALLEL_FROM {
        return 0;
    }
    let last = geometry.operands.len() - 1;
    let output = &geometry.operands[last];
    past_a_cache_line(buffers.address(last, output.dtype, output.offset), output.dtype)
}

/// The number of elements between the start of a cache line and `address`.
fn past_a_cache_line(address: *mut u8, dtype: DType) -> usize {
    address.addr() % CACHE_LINE / dtype.size_in_bytes()
}

fn has_long_rows(geometry: &Geometry) -> bool {
    stays_in_rows(geometry.columns()) || geometry.rows() == 1
}

/// Whether every operand has contiguous rows of `dtype`.
fn lies_as(geometry: &Geometry, dtype: DType) -> bool {
    geometry.operands.iter().all(|operand| operand.dtype == dtype && operand.column_stride() == 1)
}

fn is_one_row_of_floats(geometry: &Geometry) -> bool {
    let is_float = |operand: &Operand| operand.dtype == DType::F32 || is_half(operand.dtype);
    geometry.rows() == 1 && geometry.operands.iter().all(|operand| is_float(operand) && operand.column_stride() == 1)
}

fn tile_shape(geometry: &Geometry, direct: bool) -> (usize, usize) {
    let (rows, columns) = TRANSPOSED_TILE;
    if geometry.operands.last().is_some_and(Operand::is_transposed) {
        (columns, rows)
    } else if geometry.operands.iter().any(Operand::is_transposed) {
        (rows, columns)
    } else if has_long_rows(geometry) {
        let elements = if direct { DIRECT_TILE } else { STAGED_TILE };
        ((elements / geometry.columns()).max(1), elements)
    } else {
        (STAGED_TILE / geometry.columns(), geometry.columns())
    }
}
