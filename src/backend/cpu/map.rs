//! Runs an elementwise kernel, tile by tile.

use std::ops::Range;

use candle_core::{DType, Result};

use super::body::Body;
use super::draws::{Draws, OVERRUN};
use super::loops::{Loop, Loops, Span};
use super::memory::Buffers;
use super::simd::InstructionSet;
use super::stage::{CACHE_LINE, Compute, Scratch, Tile};
use super::threads;
use super::vector::MAX_LANES;
use crate::backend::geometry::{Geometry, Role};
use crate::backend::job::Job;
use crate::backend::signature::MAX_OPERANDS;

/// The elements in a tile that is staged. A few such blocks fit in the first-level cache.
const STAGED_TILE: usize = 2048;
/// The elements in a tile that is used where it lies.
const DIRECT_TILE: usize = 8192;
/// The rows and columns of a tile of a transposed operand.
const TRANSPOSED_TILE: (usize, usize) = (64, 128);
/// Below this many elements, waking the other threads costs more than it saves.
const PARALLEL_FROM: usize = 32768;

pub fn run_in_f32(job: &Job, buffers: &Buffers, loops: &Loops, instructions: InstructionSet) -> Result<()> {
    let geometry = &job.geometry;
    let dtype = geometry.operands[0].dtype;
    let is_direct = has_long_rows(geometry) && lies_as(geometry, dtype);
    let direct = if is_direct { Body::direct(loops, dtype, instructions) } else { None };
    run(job, buffers, direct.unwrap_or(Body::plain(loops.in_f32)), instructions)
}

pub fn run<T: Compute>(job: &Job, buffers: &Buffers, body: Body<T>, instructions: InstructionSet) -> Result<()> {
    let geometry = &job.geometry;
    let is_direct = lies_as(geometry, body.dtype) && !job.random;
    if is_direct && geometry.rows() == 1 {
        let mut span = body.span(&job.options, geometry.operands.len(), instructions);
        for (index, operand) in geometry.operands.iter().enumerate() {
            span.operands[index] = buffers.address(index, operand.dtype, operand.offset).cast();
        }
        // SAFETY: `Buffers` checked the bounds.
        return unsafe { run_row(job.name, body.run, &mut span, geometry.columns(), input_count(geometry)) };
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
        let mut worker = Worker { job, buffers, body: body.run, span, scratch: Scratch::new(), staged: Vec::new() };
        for task in tasks {
            let band = task / tiles_per_band;
            let tile = columns_of_tile(task % tiles_per_band, width, shift, columns);
            let row_in_plane = band % bands_per_plane * height;
            let row = band / bands_per_plane * plane + row_in_plane;
            // SAFETY: `Buffers` checked the bounds, and each tile belongs to one task.
            unsafe { worker.tile(row, tile.start, height.min(plane - row_in_plane), tile.len()) };
        }
    })
}

/// Runs the loop over one row, where it lies. The span's first operands are the `inputs`, and the rest its outputs.
///
/// # Safety
/// The operands must point to `length` contiguous elements of the span's dtype, which no other thread has.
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
    let shift = past_a_cache_line(span.operands[span.operand_count - 1].cast(), span.dtype);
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
        let bytes = column * span.dtype.size_in_bytes();
        span.operands = span.operands.map(|operand| operand.wrapping_byte_add(bytes));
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

fn input_count(geometry: &Geometry) -> usize {
    geometry.operands.partition_point(|operand| operand.role == Role::Input)
}

/// Rows with few leftover elements stay rows, so that an operand with gaps between them, or one that repeats, needn't
/// be staged. Others are run as one.
fn stays_in_rows(columns: usize) -> bool {
    columns >= 8 * MAX_LANES || columns.is_multiple_of(MAX_LANES)
}

fn has_long_rows(geometry: &Geometry) -> bool {
    stays_in_rows(geometry.columns()) || geometry.rows() == 1
}

/// Whether every operand has contiguous rows of `dtype`.
fn lies_as(geometry: &Geometry, dtype: DType) -> bool {
    geometry.operands.iter().all(|operand| operand.dtype == dtype && operand.column_stride() == 1)
}

fn tile_shape(geometry: &Geometry, direct: bool) -> (usize, usize) {
    let transposed = geometry.operands.iter().any(|o| (1..o.column_stride()).contains(&o.row_stride()));
    if transposed {
        TRANSPOSED_TILE
    } else if has_long_rows(geometry) {
        let elements = if direct { DIRECT_TILE } else { STAGED_TILE };
        ((elements / geometry.columns()).max(1), elements)
    } else {
        (STAGED_TILE / geometry.columns(), geometry.columns())
    }
}

struct Worker<'a, T> {
    job: &'a Job,
    buffers: &'a Buffers<'a>,
    body: Loop<T>,
    span: Span<T>,
    scratch: Scratch<T>,
    /// The tile that each operand's block stands for, once any is staged. An input with one value for each channel is
    /// the same tile every time.
    staged: Vec<Option<Tile>>,
}

impl<T: Compute> Worker<'_, T> {
    /// # Safety
    /// The tile must lie within one plane of the geometry, and no other thread may have it.
    unsafe fn tile(&mut self, row: usize, column: usize, rows: usize, columns: usize) {
        let geometry = &self.job.geometry;
        let instructions = self.span.instructions;
        let length = rows * columns;
        let (runs, run_length) = if stays_in_rows(columns) { (rows, columns) } else { (1, length) };
        for (index, operand) in geometry.operands.iter().enumerate() {
            let dtype = operand.dtype;
            let row_stride = operand.row_stride();
            let column_stride = operand.column_stride();
            let start = self.buffers.address(index, dtype, geometry.row_offset(operand, row) + column * column_stride);
            let tile = Tile { start, dtype, rows, columns, row_stride, column_stride };
            let runs_are_contiguous = if runs > 1 { tile.has_contiguous_rows() } else { tile.is_contiguous() };
            if dtype == self.span.dtype && runs_are_contiguous {
                self.span.operands[index] = start.cast();
                self.span.row_strides[index] = row_stride;
                if let Some(staged) = self.staged.get_mut(index) {
                    *staged = None;
                }
                continue;
            }
            self.span.operands[index] = self.scratch.block(index, length);
            self.span.row_strides[index] = columns;
            self.staged.resize(geometry.operands.len(), None);
            if self.staged[index].replace(tile) != Some(tile) && operand.role == Role::Input {
                // SAFETY: the tile is in bounds and the block is its size.
                unsafe { tile.gather(self.span.operands[index], instructions) };
            }
        }
        let inputs = input_count(geometry);
        if self.job.random {
            self.draw(row, column, rows, columns);
        }
        // SAFETY: every operand now points to `runs` contiguous runs of `self.span.dtype`.
        unsafe {
            run_rows(self.body, &mut self.span, [runs, run_length], inputs, self.job.random);
            for (index, tile) in self.staged.iter().enumerate() {
                if let Some(tile) = tile.filter(|_| geometry.operands[index].role != Role::Input) {
                    tile.scatter(self.span.operands[index], instructions);
                }
            }
        }
    }

    /// Fills the operand after the last with each element's draw.
    fn draw(&mut self, row: usize, column: usize, rows: usize, columns: usize) {
        let operand = self.span.operand_count;
        let row_length = self.job.geometry.columns();
        let block = self.scratch.block(operand, rows * columns + OVERRUN);
        self.span.operands[operand] = block;
        self.span.row_strides[operand] = columns;
        let (runs, length) = if columns == row_length { (1, rows * columns) } else { (rows, columns) };
        for run in 0..runs {
            let first = ((row + run) * row_length + column) as u64;
            self.span.instructions.run(Draws {
                key: self.job.rng_key,
                first,
                length,
                to: block.wrapping_add(run * length),
            });
        }
    }
}

/// Runs the loop over `rows` rows of any `length`. The span's first operands are the `inputs`, and the rest its
/// outputs. If the formula is `random`, the draws follow.
///
/// # Safety
/// The operands must point to that many contiguous rows of the span's dtype, which no other thread has.
#[inline(always)]
unsafe fn run_rows<T: Compute>(
    body: Loop<T>,
    span: &mut Span<T>,
    [rows, length]: [usize; 2],
    inputs: usize,
    random: bool,
) {
    let leftover = length % MAX_LANES;
    span.rows = rows;
    span.columns = length - leftover;
    // SAFETY: passed on to the caller.
    unsafe {
        body(span);
        if leftover > 0 {
            (0..rows).for_each(|row| finish_row(body, span, row, leftover, inputs, random));
        }
    }
}

/// Sends the last `count` elements of a row through the same vector code, padded, so that no result depends on
/// its position.
unsafe fn finish_row<T: Compute>(body: Loop<T>, span: &Span<T>, row: usize, count: usize, inputs: usize, random: bool) {
    let size = span.dtype.size_in_bytes();
    let tail = |index: usize| {
        span.operands[index].wrapping_byte_add((row * span.row_strides[index] + span.columns) * size).cast::<u8>()
    };
    let is_output = |index: &usize| (inputs..span.operand_count).contains(index);
    let all = 0..span.operand_count + usize::from(random);
    let mut padded = [[T::default(); MAX_LANES]; MAX_OPERANDS];
    let copies = padded.each_mut().map(|copy| copy.as_mut_ptr());
    // SAFETY: the caller vouches for the tails, and the padded copies hold `MAX_LANES`.
    unsafe {
        for index in all.clone().filter(|index| !is_output(index)) {
            tail(index).copy_to_nonoverlapping(copies[index].cast(), count * size);
        }
        body(&Span { rows: 1, columns: MAX_LANES, operands: copies, ..*span });
        for index in all.filter(is_output) {
            tail(index).copy_from_nonoverlapping(copies[index].cast(), count * size);
        }
    }
}
