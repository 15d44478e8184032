//! Runs one pass of a reduction. A task takes one chunk of the terms of a strip of neighbouring results.
//!
//! The formula's own loop writes a tile of terms to a small block, from which they join the totals.

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

use candle_core::Result;

use super::loops::Loop;
use super::memory::Buffers;
use super::simd::InstructionSet;
use super::stage::{Compute, Scratch, Tile};
use super::threads::{self, Tasks};
use super::totals::{Fold, Max, Sum};
use super::vector::{F32Vector, Vectorised};
use super::worker::{STAGED_TILE, Worker};
use crate::backend::geometry::{Operand, Role};
use crate::backend::job::{Combine, Job, ReductionPass, TERMS_IN_A_CHUNK, TOTALS};

const PARALLEL_FROM: usize = 32768;
/// The totals of this many results stay in the first-level cache.
const WIDEST_STRIP: usize = 512;

pub fn run<T: Compute>(job: &Job, pass: ReductionPass, buffers: &Buffers, body: Loop<T>) -> Result<()> {
    let geometry = &job.geometry;
    let instructions = InstructionSet::current()?;
    let terms = pass.terms(geometry);
    let results = pass.results(geometry);
    let neighbours = geometry.dims[pass.kept - 1];
    // Along a few terms most lanes would idle.
    let runs_across = neighbours > 1 && (pass.runs_across || terms < TOTALS);
    let widest = match runs_across {
        true => WIDEST_STRIP,
        false if geometry.columns() == terms => STAGED_TILE / terms.min(TERMS_IN_A_CHUNK),
        false => 1,
    };
    let strips = neighbours.div_ceil(widest);
    let width = if strips > 1 && runs_across { neighbours.div_ceil(strips).next_multiple_of(32) } else { widest };
    let plan = Plan { job, pass, buffers, instructions, runs_across, width, terms, results };

    let tasks = results / neighbours * neighbours.div_ceil(width) * terms.div_ceil(TERMS_IN_A_CHUNK);
    threads::parallel_for(job.name, tasks, results * terms >= PARALLEL_FROM, &|tasks| match pass.combine {
        Combine::Sum => instructions.run(Reducer::<T, Sum>::new(&plan, body, tasks)),
        Combine::Max => instructions.run(Reducer::<T, Max>::new(&plan, body, tasks)),
    })
}

struct Plan<'a> {
    job: &'a Job,
    pass: ReductionPass,
    buffers: &'a Buffers<'a>,
    instructions: InstructionSet,
    /// Whether a tile has a column for each result, rather than its terms along the rows.
    runs_across: bool,
    /// The results in a strip.
    width: usize,
    terms: usize,
    results: usize,
}

/// A rectangle of terms.
#[derive(Clone, Copy)]
struct Block {
    /// The numbers of its first result and of that one's first term.
    start: [usize; 2],
    /// The dimensions down its rows and along them.
    axes: [usize; 2],
    shape: [usize; 2],
}

impl Plan<'_> {
    /// The results and the terms of a task.
    fn task(&self, task: usize) -> [Range<usize>; 2] {
        let neighbours = self.job.geometry.dims[self.pass.kept - 1];
        let chunks = self.terms.div_ceil(TERMS_IN_A_CHUNK);
        let strips = neighbours.div_ceil(self.width);
        // Tasks follow one another in memory.
        let (plane, strip, chunk) = match self.runs_across {
            true => (task / strips / chunks, task % strips, task / strips % chunks),
            false => (task / chunks / strips, task / chunks % strips, task % chunks),
        };
        let first_result = plane * neighbours + strip * self.width;
        let first_term = chunk * TERMS_IN_A_CHUNK;
        [
            first_result..first_result + self.width.min(neighbours - strip * self.width),
            first_term..self.terms.min(first_term + TERMS_IN_A_CHUNK),
        ]
    }

    /// The first block of these terms, and how many of each result's it has.
    fn block(&self, results: &Range<usize>, terms: &Range<usize>) -> (Block, usize) {
        let geometry = &self.job.geometry;
        let (kept, last) = (self.pass.kept - 1, geometry.dims.len() - 1);
        let start = [results.start, terms.start];
        let columns = geometry.columns();
        let in_row = terms.len().min(columns - terms.start % columns);
        if self.runs_across {
            let rows = in_row.min(STAGED_TILE / results.len());
            return (Block { start, axes: [last, kept], shape: [rows, results.len()] }, rows);
        }
        if in_row < columns || columns == self.terms {
            return (Block { start, axes: [kept, last], shape: [results.len(), in_row] }, in_row);
        }
        let plane = geometry.rows_per_plane();
        let rows = (terms.len() / columns).min(plane - terms.start / columns % plane);
        (Block { start, axes: [last - 1, last], shape: [rows, columns] }, rows * columns)
    }

    #[inline]
    fn tile(&self, index: usize, operand: &Operand, Block { start, axes, shape }: Block) -> Tile {
        let geometry = &self.job.geometry;
        let offset = operand.offset
            + geometry.distance(operand, 0..self.pass.kept, start[0])
            + geometry.distance(operand, self.pass.kept..geometry.dims.len(), start[1]);
        let dtype = operand.dtype;
        let [rows, columns] = shape;
        let [row_stride, column_stride] = axes.map(|axis| operand.strides[axis]);
        Tile { start: self.buffers.address(index, dtype, offset), dtype, rows, columns, row_stride, column_stride }
    }

    /// Writes the results of one chunk.
    ///
    /// # Safety
    /// No other thread may have them.
    unsafe fn store<T: Compute>(&self, values: &mut [T], first_result: usize, first_term: usize) {
        if self.pass.divisor != 1.0 {
            values.iter_mut().for_each(|value| *value = *value / T::from_f64(self.pass.divisor));
        }
        let operands = &self.job.geometry.operands;
        let block = Block { start: [first_result, 0], axes: [self.pass.kept - 1; 2], shape: [1, values.len()] };
        let tile = self.tile(operands.len() - 1, &operands[operands.len() - 1], block);
        let tile = tile.moved_by(first_term / TERMS_IN_A_CHUNK * self.results);
        // SAFETY: the launch allocated the results of every chunk.
        unsafe { tile.scatter(values.as_mut_ptr(), self.instructions) };
    }
}

/// One thread's share.
struct Reducer<'a, 'b, T, F> {
    plan: &'a Plan<'a>,
    tasks: Tasks<'b>,
    worker: Worker<'a, T>,
    terms: Scratch<T>,
    fold: PhantomData<F>,
}

impl<'a, 'b, T: Compute, F: Fold<T>> Reducer<'a, 'b, T, F> {
    fn new(plan: &'a Plan, body: Loop<T>, tasks: Tasks<'b>) -> Self {
        let span = T::span(&plan.job.options, plan.job.geometry.operands.len(), plan.instructions);
        Self { plan, tasks, worker: Worker::new(plan.job, body, span), terms: Scratch::new(), fold: PhantomData }
    }

    /// The terms, in rows that are contiguous. They last until the next call.
    #[inline(never)]
    fn compute(&mut self, block: Block) -> Tile {
        const SHORTEST_DIRECT_ROW: usize = 64;
        let plan = self.plan;
        let [rows, columns] = block.shape;
        if plan.pass.is_identity {
            let tile = plan.tile(0, &plan.job.geometry.operands[0], block);
            let has_long_rows = tile.has_contiguous_rows() && columns >= SHORTEST_DIRECT_ROW;
            if tile.dtype == T::DTYPE && (has_long_rows || tile.is_contiguous()) {
                return tile;
            }
        }
        let start = self.terms.block(0, rows * columns).cast();
        let terms = Tile { start, dtype: T::DTYPE, rows, columns, row_stride: columns, column_stride: 1 };
        let tile_of = |index, operand: &Operand| match operand.role {
            Role::Input => plan.tile(index, operand, block),
            _ => terms,
        };
        // SAFETY: `Buffers` checked the bounds, and the block of terms is this thread's.
        unsafe {
            match plan.pass.is_identity {
                true => tile_of(0, &plan.job.geometry.operands[0]).gather(start.cast::<T>(), plan.instructions),
                false => self.worker.run(block.shape, tile_of),
            }
        }
        terms
    }

    /// Leaves the results at the start of `totals`, which has a row for each turn.
    #[inline(always)]
    fn across(&mut self, totals: &mut [T], results: &Range<usize>, mut terms: Range<usize>) {
        let width = results.len();
        let turns = TOTALS.min(terms.len().next_power_of_two());
        let totals = &mut totals[..turns * width];
        totals.fill(F::identity());
        while !terms.is_empty() {
            let (block, count) = self.plan.block(results, &terms);
            let tile = self.compute(block);
            let (runs, rows) = if tile.is_contiguous() { (1, count) } else { (count, 1) };
            for run in 0..runs {
                // SAFETY: `compute` gave that many contiguous terms there.
                F::deal(totals, (terms.start + run) % TOTALS * width, unsafe { run_of(tile, run, rows * width) });
            }
            terms.start += count;
        }
        F::halve(totals, width);
    }

    /// The same, where each result has its terms along the rows.
    #[inline(always)]
    fn along(&mut self, totals: &mut [T], results: &Range<usize>, mut terms: Range<usize>) {
        let (of_results, _) = totals[..TOTALS * results.len()].as_chunks_mut::<TOTALS>();
        of_results.fill([F::identity(); TOTALS]);
        while !terms.is_empty() {
            let (block, count) = self.plan.block(results, &terms);
            let tile = self.compute(block);
            let is_one_run = results.len() == 1 && tile.is_contiguous();
            let (runs, length) = if is_one_run { (1, count) } else { (tile.rows, tile.columns) };
            for run in 0..runs {
                let (result, before) = if results.len() == 1 { (0, run * length) } else { (run, 0) };
                // SAFETY: `compute` gave that many contiguous terms there.
                let run = unsafe { run_of(tile, run, length) };
                F::deal_to_one(&mut of_results[result], (terms.start + before) % TOTALS, run);
            }
            terms.start += count;
        }
        for result in 0..results.len() {
            let mut own: [T; TOTALS] = *totals[result * TOTALS..].first_chunk().expect("it has its totals");
            F::halve(&mut own, 1);
            totals[result] = own[0];
        }
    }
}

impl<T: Compute, F: Fold<T>> Vectorised for Reducer<'_, '_, T, F> {
    #[inline(always)]
    fn run<V: F32Vector>(mut self) {
        let plan = self.plan;
        let mut scratch = Scratch::new();
        let totals = scratch.values(TOTALS * plan.width.min(plan.results));
        while let Some(task) = self.tasks.next() {
            let [results, terms] = plan.task(task);
            let first_term = terms.start;
            if plan.runs_across {
                self.across(totals, &results, terms);
            } else {
                self.along(totals, &results, terms);
            }
            // SAFETY: each chunk of each result belongs to one task.
            unsafe { plan.store(&mut totals[..results.len()], results.start, first_term) };
        }
    }
}

/// # Safety
/// `length` values of `T` must be readable from the start of that row on, for as long as the slice is used.
#[inline(always)]
unsafe fn run_of<'a, T>(tile: Tile, row: usize, length: usize) -> &'a [T] {
    // SAFETY: passed on to the caller.
    unsafe { slice::from_raw_parts(tile.start.cast::<T>().add(row * tile.row_stride), length) }
}
