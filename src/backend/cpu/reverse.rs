//! Copies each line in reverse order.

use std::ops::Range;

use candle_core::Result;

use super::memory::Buffers;
use super::simd::InstructionSet;
use super::strips::{Strided, Strips};
use super::threads;
use super::vector::{F32Vector, Vectorised};
use crate::backend::lines::job::LineJob;

const ELEMENTS_IN_A_TASK: usize = 8192;
const PARALLEL_FROM: usize = 32768;

pub fn run(job: &LineJob, buffers: &Buffers) -> Result<()> {
    match job.dtype().size_in_bytes() {
        1 => run_as::<u8>(job, buffers),
        2 => run_as::<u16>(job, buffers),
        4 => run_as::<u32>(job, buffers),
        _ => run_as::<u64>(job, buffers),
    }
}

fn run_as<T: Copy>(job: &LineJob, buffers: &Buffers) -> Result<()> {
    let instructions = InstructionSet::current()?;
    let geometry = &job.geometry;
    let length = geometry.columns();
    let runs_across = job.runs_across();
    let width = if runs_across { ELEMENTS_IN_A_TASK } else { ELEMENTS_IN_A_TASK.div_ceil(length) };
    let strips = Strips { geometry, buffers, width: width.min(geometry.rows_per_plane()) };
    let step = ELEMENTS_IN_A_TASK.div_ceil(strips.width);
    let parts = length.div_ceil(step);
    threads::parallel_for(job.name, strips.count() * parts, geometry.rows() * length >= PARALLEL_FROM, &|tasks| {
        for task in tasks {
            let (first_line, lines) = strips.lines(task / parts);
            let [from, to] = [0, 1].map(|operand| strips.operand::<T>(operand, first_line));
            let first = task % parts * step;
            let positions = first..length.min(first + step);
            instructions.run(Copying { from, to, lines, positions, last: length - 1, runs_across });
        }
    })
}

/// One task's part. Made only where `Buffers` has checked the bounds.
struct Copying<T> {
    from: Strided<T>,
    to: Strided<T>,
    lines: usize,
    positions: Range<usize>,
    last: usize,
    runs_across: bool,
}

impl<T: Copy> Vectorised for Copying<T> {
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        let Self { from, to, lines, positions, last, runs_across } = self;
        // SAFETY: both operands have these lines and positions, and no other task writes them.
        unsafe {
            if runs_across && [from.across, to.across] == [1; 2] {
                positions.for_each(|position| {
                    to.at(0, position).copy_from_nonoverlapping(from.at(0, last - position), lines)
                });
            } else if [from.along, to.along] == [1; 2] {
                for line in 0..lines {
                    let (from, to) = (from.at(line, last), to.at(line, 0));
                    for position in positions.clone() {
                        to.add(position).write(*from.sub(position));
                    }
                }
            } else {
                for position in positions {
                    (0..lines).for_each(|line| to.at(line, position).write(*from.at(line, last - position)));
                }
            }
        }
    }
}
