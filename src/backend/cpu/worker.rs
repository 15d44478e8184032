//! Runs an elementwise loop over one tile, and stages the operands that it can't take where they lie.

use super::draws::{Draws, OVERRUN};
use super::loops::{Loop, Span};
use super::stage::{Compute, Scratch, Tile};
use super::vector::MAX_LANES;
use crate::backend::geometry::{Geometry, Operand, Role};
use crate::backend::job::Job;
use crate::backend::signature::MAX_OPERANDS;
use crate::tensor::is_half;

/// The elements in a tile that is staged. A few such blocks fit in the first-level cache.
pub const STAGED_TILE: usize = 2048;

pub fn input_count(geometry: &Geometry) -> usize {
    geometry.operands.partition_point(|operand| operand.role == Role::Input)
}

/// Rows with few leftover elements stay rows, so that an operand with gaps between them, or one that repeats, needn't
/// be staged. Others are run as one.
pub fn stays_in_rows(columns: usize) -> bool {
    columns >= 8 * MAX_LANES || columns.is_multiple_of(MAX_LANES)
}

pub struct Worker<'a, T> {
    job: &'a Job,
    body: Loop<T>,
    span: Span<T>,
    scratch: Scratch<T>,
    /// The tile that each operand's block stands for, once any is staged. An input with one value for each channel is
    /// the same tile every time.
    staged: Vec<Option<Tile>>,
}

impl<'a, T: Compute> Worker<'a, T> {
    pub fn new(job: &'a Job, body: Loop<T>, span: Span<T>) -> Self {
        Self { job, body, span, scratch: Scratch::new(), staged: Vec::new() }
    }

    /// `tile_of` takes each operand with its index.
    ///
    /// # Safety
    /// The tiles must be in bounds and have this shape, and no other thread may have those of the outputs.
    pub unsafe fn run(&mut self, [rows, columns]: [usize; 2], tile_of: impl Fn(usize, &Operand) -> Tile) {
        let geometry = &self.job.geometry;
        let instructions = self.span.instructions;
        if self.job.is_identity {
            let [from, to] = [0, 1].map(|index| tile_of(index, &geometry.operands[index]));
            let is_a_block = |tile: Tile| tile.dtype == T::DTYPE && tile.is_contiguous();
            if is_a_block(to) {
                // SAFETY: passed on to the caller.
                return unsafe { from.gather(to.start.cast::<T>(), instructions) };
            } else if is_a_block(from) && is_half(to.dtype) {
                // SAFETY: passed on to the caller.
                return unsafe { to.scatter(from.start.cast::<T>(), instructions) };
            } else if is_half(to.dtype) {
                let block = self.scratch.block(0, rows * columns);
                // SAFETY: passed on to the caller, and the block is the tile's size.
                return unsafe {
                    from.gather(block, instructions);
                    to.scatter(block, instructions)
                };
            }
        }
        let length = rows * columns;
        let (runs, run_length) = if stays_in_rows(columns) { (rows, columns) } else { (1, length) };
        for (index, operand) in geometry.operands.iter().enumerate() {
            let tile @ Tile { start, dtype, row_stride, .. } = tile_of(index, operand);
            let runs_are_contiguous = if runs > 1 { tile.has_contiguous_rows() } else { tile.is_contiguous() };
            // A block holds `T`, which a loop over half types can't take.
            let is_better_staged = dtype == T::DTYPE && tile.repeats_a_misaligned_row();
            if dtype == self.span.dtypes[index] && runs_are_contiguous && !is_better_staged {
                self.span.operands[index] = start.cast();
                self.span.row_strides[index] = row_stride;
                if let Some(staged) = self.staged.get_mut(index) {
                    *staged = None;
                }
                continue;
            }
            let tile = if runs > 1 { tile.distinct_rows() } else { tile };
            self.span.operands[index] = self.scratch.block(index, tile.rows * columns);
            self.span.row_strides[index] = if tile.rows > 1 { columns } else { 0 };
            self.staged.resize(geometry.operands.len(), None);
            if self.staged[index].replace(tile) != Some(tile) && operand.role == Role::Input {
                // SAFETY: the tile is in bounds and the block is its size.
                unsafe { tile.gather(self.span.operands[index], instructions) };
            }
        }
        let inputs = input_count(geometry);
        // SAFETY: every operand now points to `runs` contiguous runs of the dtype that the span gives it.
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
    pub fn draw(&mut self, row: usize, column: usize, rows: usize, columns: usize) {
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
/// The operands must point to that many contiguous rows of the span's dtypes, which no other thread has.
#[inline(always)]
pub unsafe fn run_rows<T: Compute>(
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
    let size = |index: usize| span.dtypes[index].size_in_bytes();
    let tail = |index: usize| {
        let offset = row * span.row_strides[index] + span.columns;
        span.operands[index].wrapping_byte_add(offset * size(index)).cast::<u8>()
    };
    let is_output = |index: &usize| (inputs..span.operand_count).contains(index);
    let all = 0..span.operand_count + usize::from(random);
    let mut padded = [[T::default(); MAX_LANES]; MAX_OPERANDS];
    let copies = padded.each_mut().map(|copy| copy.as_mut_ptr());
    // SAFETY: the caller vouches for the tails, and the padded copies hold `MAX_LANES`.
    unsafe {
        for index in all.clone().filter(|index| !is_output(index)) {
            tail(index).copy_to_nonoverlapping(copies[index].cast(), count * size(index));
        }
        body(&Span { rows: 1, columns: MAX_LANES, operands: copies, ..*span });
        for index in all.filter(is_output) {
            tail(index).copy_from_nonoverlapping(copies[index].cast(), count * size(index));
        }
    }
}
