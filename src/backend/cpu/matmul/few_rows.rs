//! Products of a few rows, as in generation. Reading the second factor takes all their time, so it is read once, where
//! it lies and in its own dtype.

use std::ops::Range;

use candle_core::{DType, Result};
use half::{bf16, f16};

use super::product::Start;
use crate::backend::cpu::halves::Widen;
use crate::backend::cpu::matrices::Matrices;
use crate::backend::cpu::memory::prefetch_run;
use crate::backend::cpu::simd::InstructionSet;
use crate::backend::cpu::stage::{Scratch, Tile};
use crate::backend::cpu::threads;
use crate::backend::cpu::vector::{F32Vector, Lanes, MAX_LANES, Vectorised, each_vector};

const MOST_ROWS: usize = 4;
/// So many runs of the second factor are read side by side. One would leave much of the memory's bandwidth unused.
const RUNS: usize = 4;
/// How far ahead a run of a half type is prefetched.
const BYTES_AHEAD: usize = 2048;
/// A long sum starts afresh after this many terms in a lane, which keeps its rounding error small.
const TERMS_IN_A_LANE: usize = 512;
const LONGEST_STEP: usize = TERMS_IN_A_LANE * MAX_LANES;
/// A task's sums stay in the first-level cache.
const MOST_SUMS: usize = 4096;
/// With fewer of the second factor's elements to read, one thread is faster.
const PARALLEL_FROM: usize = 1 << 16;

/// Whether the product of `a` and `b` is one for [`run`].
pub fn suits(a: Tile, b: Tile) -> bool {
    let run_length = match (b.row_stride, b.column_stride) {
        (1, _) => b.rows,
        (_, 1) => b.columns,
        _ => 0,
    };
    a.rows <= MOST_ROWS && a.columns > 0 && run_length >= MAX_LANES
}

/// `output = a · b + start`. The shapes must fit each other, and the output must not be empty.
pub fn run(a: &Matrices, b: &Matrices, start: Start<f32>, output: &Matrices) -> Result<()> {
    let instructions = InstructionSet::current()?;
    let Tile { rows, columns: depth, .. } = a.matrix(0);
    let columns = b.matrix(0).columns;
    let count = a.count();
    let fewest_blocks = threads::count().div_ceil(count);
    let width = columns.div_ceil(fewest_blocks).min(MOST_SUMS / rows).next_multiple_of(MAX_LANES);
    let blocks = columns.div_ceil(width);
    let is_parallel = (count * columns).saturating_mul(depth) >= PARALLEL_FROM;

    threads::parallel_for("matmul", count * blocks, is_parallel, &|tasks| {
        let mut scratch = Scratch::<f32>::new();
        let room = scratch.values(rows * (2 * width + depth.min(LONGEST_STEP)));
        let (totals, rest) = room.split_at_mut(rows * width);
        let (sums, factors) = rest.split_at_mut(rows * width);
        for task in tasks {
            let index = task / blocks;
            let left = task % blocks * width;
            let block = left..columns.min(left + width);
            let b = b.matrix(index).with_columns(block.clone());
            let output = output.matrix(index).with_columns(block);
            let totals = &mut totals[..rows * b.columns];
            let sums = &mut sums[..totals.len()];
            // SAFETY: the tiles are in bounds, the bias has a value for each column, and each block belongs to one task.
            unsafe {
                match start.at_column(left) {
                    Start::Zero => totals.fill(0.0),
                    Start::Bias(bias) => {
                        let bias = std::slice::from_raw_parts(bias, b.columns);
                        totals.chunks_mut(b.columns).for_each(|row| row.copy_from_slice(bias));
                    }
                    Start::Output => output.gather(totals.as_mut_ptr(), instructions),
                }
                for terms in steps(b) {
                    let factors = &mut factors[..rows * terms.len()];
                    a.matrix(index).with_columns(terms.clone()).gather(factors.as_mut_ptr(), instructions);
                    instructions.run(Step { factors, b: b.with_rows(terms), sums });
                    totals.iter_mut().zip(&*sums).for_each(|(total, sum)| *total += sum);
                }
                output.scatter(totals.as_mut_ptr(), instructions);
            }
        }
    })
}

fn has_terms_in_lanes(b: Tile) -> bool {
    b.row_stride == 1
}

fn steps(b: Tile) -> impl Iterator<Item = Range<usize>> {
    let length = if has_terms_in_lanes(b) { LONGEST_STEP } else { TERMS_IN_A_LANE };
    (0..b.rows).step_by(length).map(move |first| first..b.rows.min(first + length))
}

/// `sums = factors · b`. Whoever runs it vouches that `b` is readable.
struct Step<'a> {
    factors: &'a [f32],
    b: Tile,
    sums: &'a mut [f32],
}

impl Vectorised for Step<'_> {
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        match self.b.dtype {
            DType::BF16 => self.over::<V, bf16>(),
            DType::F16 => self.over::<V, f16>(),
            _ => self.over::<V, f32>(),
        }
    }
}

impl Step<'_> {
    #[inline(always)]
    fn over<V: F32Vector, E: Widen>(self) {
        if has_terms_in_lanes(self.b) { self.dot_columns::<V, E>() } else { self.add_up_rows::<V, E>() }
    }

    /// The runs are columns. Each is taken from its own quarter of `b`, which is then read from start to end.
    #[inline(always)]
    fn dot_columns<V: F32Vector, E: Widen>(self) {
        let Self { factors, b, sums } = self;
        let spacing = b.columns.div_ceil(RUNS);
        for first in 0..spacing {
            // Past the last column, that one is computed again.
            let mut columns = [0; RUNS];
            let mut runs = [b.start.cast::<E>().cast_const(); RUNS];
            for run in 0..RUNS {
                columns[run] = (first + run * spacing).min(b.columns - 1);
                runs[run] = runs[run].wrapping_add(columns[run] * b.column_stride);
            }
            for (factors, sums) in factors.chunks_exact(b.rows).zip(sums.chunks_exact_mut(b.columns)) {
                let mut dots = [V::splat(0.0); RUNS];
                each_vector::<V>(
                    0,
                    b.rows,
                    #[inline(always)]
                    // SAFETY: the lanes lie within the row of factors, and within each column.
                    |Lanes { start: at, count }| unsafe {
                        let factors = V::load_first(factors.as_ptr().add(at), count);
                        for run in 0..RUNS {
                            // A half type has more work to a byte, so the CPU's own reading ahead falls short.
                            if size_of::<E>() < size_of::<f32>() {
                                prefetch_run(runs[run].wrapping_add(at).wrapping_byte_add(BYTES_AHEAD), V::LANES);
                            }
                            dots[run] = E::load_first::<V>(runs[run].add(at), count).mul_add(factors, dots[run]);
                        }
                    },
                );
                for run in 0..RUNS {
                    sums[columns[run]] = dots[run].lane_sum().first();
                }
            }
        }
    }

    /// The runs are rows.
    #[inline(always)]
    fn add_up_rows<V: F32Vector, E: Widen>(mut self) {
        self.sums.fill(0.0);
        let spacing = self.b.rows / RUNS;
        for first in 0..spacing {
            self.add_rows::<V, E, RUNS>(first, spacing);
        }
        for row in spacing * RUNS..self.b.rows {
            self.add_rows::<V, E, 1>(row, 0);
        }
    }

    #[inline(always)]
    fn add_rows<V: F32Vector, E: Widen, const COUNT: usize>(&mut self, first: usize, spacing: usize) {
        let b = self.b;
        for (factors, sums) in self.factors.chunks_exact(b.rows).zip(self.sums.chunks_exact_mut(b.columns)) {
            let mut runs = [(b.start.cast::<E>().cast_const(), V::splat(0.0)); COUNT];
            for run in 0..COUNT {
                let row = first + run * spacing;
                runs[run] = (runs[run].0.wrapping_add(row * b.row_stride), V::splat(factors[row]));
            }
            each_vector::<V>(
                0,
                b.columns,
                #[inline(always)]
                // SAFETY: the lanes lie within the row of sums, and within each row of `b`.
                |Lanes { start: at, count }| unsafe {
                    let mut sum = V::load_first(sums.as_ptr().add(at), count);
                    for run in 0..COUNT {
                        // A task has only a part of each row, so the CPU can't foresee the next.
                        prefetch_run(runs[run].0.wrapping_add(b.row_stride + at), V::LANES);
                        sum = E::load_first::<V>(runs[run].0.add(at), count).mul_add(runs[run].1, sum);
                    }
                    sum.store_first(sums.as_mut_ptr().add(at), count);
                },
            );
        }
    }
}
