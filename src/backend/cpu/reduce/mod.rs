//! Runs one pass of a reduction.
//!
//! `plan` cuts it into blocks. The formula's own loop writes a block's terms to a small buffer, from which they join the
//! `totals`. So a formula is not compiled again to be reduced.

mod plan;
mod totals;

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

use candle_core::Result;

use super::loops::Loop;
use super::memory::Buffers;
use super::simd::InstructionSet;
use super::stage::{Compute, Scratch, Tile};
use super::threads::{self, Tasks};
use super::vector::{F32Vector, Vectorised};
use super::worker::Worker;
use crate::backend::geometry::{Operand, Role};
use crate::backend::job::{Combine, Job, ReductionPass, TOTALS};
use plan::{Block, Plan, Sweep};
use totals::{Fold, Max, ROUNDS_AT_ONCE, Sum};

const PARALLEL_FROM: usize = 32768;

pub fn run<T: Compute>(job: &Job, pass: ReductionPass, buffers: &Buffers, body: Loop<T>) -> Result<()> {
    let instructions = InstructionSet::current()?;
    let plan = Plan::new::<T>(job, pass, buffers, instructions);
    let is_large = job.geometry.rows() * job.geometry.columns() >= PARALLEL_FROM;
    threads::parallel_for(job.name, plan.tasks(), is_large, &|tasks| match pass.combine {
        Combine::Sum => instructions.run(Reducer::<T, Sum>::new(&plan, body, tasks)),
        Combine::Max => instructions.run(Reducer::<T, Max>::new(&plan, body, tasks)),
    })
}

/// One thread's share.
struct Reducer<'a, 'b, T, F> {
    plan: &'a Plan<'a>,
    tasks: Tasks<'b>,
    worker: Worker<'a, T>,
    terms: Scratch<T>,
    fold: PhantomData<F>,
}

/// Each sweep leaves its results at the start of `totals`, and gives their number.
impl<'a, 'b, T: Compute, F: Fold<T>> Reducer<'a, 'b, T, F> {
    fn new(plan: &'a Plan, body: Loop<T>, tasks: Tasks<'b>) -> Self {
        let span = T::span(&plan.job.options, plan.job.geometry.operands.len(), plan.instructions);
        Self { plan, tasks, worker: Worker::new(plan.job, body, span), terms: Scratch::new(), fold: PhantomData }
    }

    /// The terms, which last until the next call.
    #[inline(never)]
    fn compute(&mut self, block: Block) -> Terms<'_, T> {
        let plan = self.plan;
        let [rows, columns] = block.shape;
        let identical = plan.job.is_identity.then(|| plan.tile(0, &plan.job.geometry.operands[0], block));
        if let Some(tile) = identical.filter(|tile| tile.dtype == T::DTYPE && tile.has_contiguous_rows()) {
            return Terms(tile, PhantomData);
        }
        let start = self.terms.block(0, rows * columns);
        let terms = Tile { rows, ..Tile::run(start.cast(), T::DTYPE, columns) };
        let tile_of = |index, operand: &Operand| match operand.role {
            Role::Input => plan.tile(index, operand, block),
            _ => terms,
        };
        // SAFETY: `Buffers` checked the bounds, and the buffer of terms is this thread's.
        unsafe {
            match identical {
                Some(tile) => tile.gather(start, plan.instructions),
                None => self.worker.run(block.shape, tile_of),
            }
        }
        Terms(terms, PhantomData)
    }

    /// `totals` has a row for each turn.
    #[inline(always)]
    fn across(&mut self, totals: &mut [T], results: &Range<usize>, mut numbers: Range<usize>) -> usize {
        let width = results.len();
        let totals = &mut totals[..TOTALS.min(numbers.len().next_power_of_two()) * width];
        totals.fill(F::identity());
        while !numbers.is_empty() {
            let block = self.plan.block(results, &numbers);
            let terms = self.compute(block);
            let mut row = 0;
            while row < block.terms {
                let turn = (numbers.start + row) % TOTALS;
                let left = block.terms - row;
                if turn == 0 && left >= ROUNDS_AT_ONCE * TOTALS {
                    let rows = terms.rows_at_once(TOTALS);
                    for turn in (0..TOTALS).step_by(rows) {
                        let rounds = std::array::from_fn(|round| terms.rows(row + round * TOTALS + turn, rows));
                        F::each_of(&mut totals[turn * width..][..rows * width], rounds);
                    }
                    row += ROUNDS_AT_ONCE * TOTALS;
                } else {
                    let rows = terms.rows_at_once(left.min(TOTALS - turn));
                    F::each(&mut totals[turn * width..], terms.rows(row, rows));
                    row += rows;
                }
            }
            numbers.start += block.terms;
        }
        F::halve(totals, width);
        width
    }

    /// For blocks in which each row is a whole chunk.
    #[inline(always)]
    fn by_rows(&mut self, totals: &mut [T], results: &Range<usize>, mut numbers: Range<usize>) -> usize {
        let mut count = 0;
        while !numbers.is_empty() {
            let block = self.plan.block(results, &numbers);
            let terms = self.compute(block);
            let rows = block.shape[0];
            // An odd row is paired with itself.
            for pair in (0..rows).step_by(2).map(|row| [row, (row + 1).min(rows - 1)]) {
                let dealt = F::dealt(
                    [[F::identity(); TOTALS]; 2],
                    [terms.onwards(pair[0]), terms.onwards(pair[1])],
                    block.shape[1],
                );
                totals[count + pair[0]] = F::result(dealt[0]);
                totals[count + pair[1]] = F::result(dealt[1]);
            }
            count += rows;
            numbers.start += block.terms;
        }
        count
    }

    #[inline(always)]
    fn scattered(&mut self, totals: &mut [T], results: &Range<usize>, mut numbers: Range<usize>) -> usize {
        let mut own = [F::identity(); TOTALS];
        while !numbers.is_empty() {
            let block = self.plan.block(results, &numbers);
            let terms = self.compute(block);
            let rows = terms.rows_at_once(block.shape[0]);
            for row in (0..block.shape[0]).step_by(rows) {
                F::deal(&mut own, numbers.start % TOTALS, terms.rows(row, rows));
                numbers.start += rows * block.shape[1];
            }
        }
        totals[0] = F::result(own);
        1
    }
}

impl<T: Compute, F: Fold<T>> Vectorised for Reducer<'_, '_, T, F> {
    #[inline(always)]
    fn run<V: F32Vector>(mut self) {
        let plan = self.plan;
        let mut scratch = Scratch::new();
        let totals = scratch.values(plan.room_for_totals());
        while let Some(task) = self.tasks.next() {
            let [results, numbers] = plan.task(task);
            let first_term = numbers.start;
            let count = match plan.sweep {
                Sweep::Across => self.across(totals, &results, numbers),
                Sweep::Results | Sweep::Chunks => self.by_rows(totals, &results, numbers),
                Sweep::Scattered => self.scattered(totals, &results, numbers),
            };
            // SAFETY: each task is given out once.
            unsafe { plan.store(&mut totals[..count], results.start, first_term) };
        }
    }
}

/// A tile of `T` with contiguous rows, which is readable for `'a`.
struct Terms<'a, T>(Tile, PhantomData<&'a [T]>);

impl<'a, T> Terms<'a, T> {
    /// `most`, if the rows lie end to end, and otherwise 1.
    #[inline(always)]
    fn rows_at_once(&self, most: usize) -> usize {
        if self.0.is_contiguous() { most } else { 1 }
    }

    /// A row, and the later ones too if they lie end to end.
    #[inline(always)]
    fn onwards(&self, row: usize) -> &'a [T] {
        self.rows(row, self.rows_at_once(self.0.rows - row))
    }

    #[inline(always)]
    fn rows(&self, first: usize, count: usize) -> &'a [T] {
        let Tile { start, rows, columns, row_stride, .. } = self.0;
        assert!(first + count <= rows && count == self.rows_at_once(count));
        // SAFETY: the rows are within the tile, and lie end to end.
        unsafe { slice::from_raw_parts(start.cast::<T>().add(first * row_stride), count * columns) }
    }
}
