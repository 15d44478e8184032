//! Unpacks a quantised matrix's rows, or multiplies them by one vector.

use std::ops::Range;

use candle_core::{Layout, Result, Storage};

use super::decode::Decoder;
use crate::backend::cpu::matrices::Matrices;
use crate::backend::cpu::memory::bytes_in;
use crate::backend::cpu::simd::InstructionSet;
use crate::backend::cpu::stage::{Compute, Scratch, Tile};
use crate::backend::cpu::threads;
use crate::backend::cpu::vector::{F32Vector, Vectorised};
use crate::backend::job::Buffer;
use crate::backend::quantized::job::{QuantizedJob, Work};
use crate::tensor::{StorageMut, zeroed};

/// With fewer of the matrix's elements to read, one thread is faster.
const PARALLEL_FROM: usize = 1 << 16;
const ROWS_IN_A_TASK: usize = 32;

pub fn run_quantized(job: &QuantizedJob, read: &[&Storage], written: &mut StorageMut) -> Result<()> {
    let (parts, operands) = read.split_at(job.parts.len());
    let decoder = &Decoder::new(job.name, job.encoding, &job.parts, parts)?;
    match job.work {
        Work::Unpack => unpack(job, decoder, written, &|index| Some(job.first_row + index)),
        Work::Lookup => {
            let ids = values_in::<f64>(job.name, &job.operands[0], operands[0])?;
            let is_a_row = |id: &f64| (0.0..decoder.rows as f64).contains(id);
            unpack(job, decoder, written, &|index| Some(ids[index]).filter(is_a_row).map(|id| id as usize))
        }
        Work::Dot => {
            let operand = |index| values_in::<f32>(job.name, &job.operands[index], operands[index]);
            let bias = (operands.len() > 1).then(|| operand(1)).transpose()?;
            dot(job, decoder, &operand(0)?, bias.as_deref(), written)
        }
    }
}

/// A copy of a buffer that isn't empty, in `T`.
fn values_in<T: Compute>(name: &str, buffer: &Buffer, storage: &Storage) -> Result<Vec<T>> {
    let start = bytes_in(name, buffer, storage)?.as_ptr().cast_mut();
    let mut values = zeroed(buffer.length)?;
    // SAFETY: the buffer is in bounds, and the copy is as long.
    unsafe { Tile::run(start, buffer.dtype, buffer.length).gather(values.as_mut_ptr(), InstructionSet::current()?) };
    Ok(values)
}

/// Calls `work` on all threads, with ranges that together cover the job's rows.
fn for_each_band(job: &QuantizedJob, work: &(dyn Fn(Range<usize>, &mut Scratch<f32>) + Sync)) -> Result<()> {
    let is_parallel = job.rows * job.encoding.dims[1] >= PARALLEL_FROM;
    threads::parallel_for(job.name, job.rows.div_ceil(ROWS_IN_A_TASK), is_parallel, &|tasks| {
        let mut scratch = Scratch::new();
        for task in tasks {
            work(task * ROWS_IN_A_TASK..job.rows.min((task + 1) * ROWS_IN_A_TASK), &mut scratch);
        }
    })
}

/// `row_of` gives the matrix's row for each of the output's, or none for zeros.
fn unpack(
    job: &QuantizedJob,
    decoder: &Decoder,
    written: &mut StorageMut,
    row_of: &(dyn Fn(usize) -> Option<usize> + Sync),
) -> Result<()> {
    let instructions = InstructionSet::current()?;
    let columns = decoder.columns;
    let output = Matrices::writing(job.name, &Layout::contiguous((job.rows, columns)), job.written, written)?;
    for_each_band(job, &|band, scratch| {
        let values = scratch.values(columns);
        for index in band {
            match row_of(index) {
                // SAFETY: there is room for a row.
                Some(row) => unsafe { decoder.unpack(row..row + 1, 0..columns, values.as_mut_ptr(), instructions) },
                None => values.fill(0.0),
            }
            // SAFETY: each row of the output belongs to one task.
            unsafe { output.matrix(0).with_rows(index..index + 1).scatter(values.as_mut_ptr(), instructions) };
        }
    })
}

fn dot(job: &QuantizedJob, decoder: &Decoder, x: &[f32], bias: Option<&[f32]>, written: &mut StorageMut) -> Result<()> {
    let instructions = InstructionSet::current()?;
    let output = Matrices::writing(job.name, &Layout::contiguous((1, job.rows)), job.written, written)?;
    let mut in_lane_order = Scratch::new();
    let x = evens_then_odds(x, instructions.lanes(), in_lane_order.values(decoder.columns));
    for_each_band(job, &|band, _| {
        let sums = &mut [0.0; ROWS_IN_A_TASK][..band.len()];
        instructions.run(Dot { decoder, first_row: band.start, x, sums });
        if let Some(bias) = bias {
            sums.iter_mut().zip(&bias[band.clone()]).for_each(|(sum, bias)| *sum += bias);
        }
        // SAFETY: each part of the output belongs to one task.
        unsafe { output.matrix(0).with_columns(band).scatter(sums.as_mut_ptr(), instructions) };
    })
}

/// Puts each vector of `x` in the order in which the decoder gives the matrix's.
fn evens_then_odds<'a>(x: &[f32], lanes: usize, room: &'a mut [f32]) -> &'a [f32] {
    for (from, to) in x.chunks_exact(lanes).zip(room.chunks_exact_mut(lanes)) {
        let (evens, odds) = to.split_at_mut(lanes / 2);
        for ((even, odd), pair) in evens.iter_mut().zip(odds).zip(from.as_chunks().0) {
            [*even, *odd] = *pair;
        }
    }
    room
}

struct Dot<'a> {
    decoder: &'a Decoder<'a>,
    first_row: usize,
    x: &'a [f32],
    sums: &'a mut [f32],
}

impl Vectorised for Dot<'_> {
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        let Self { decoder, first_row, x, sums } = self;
        for (row, sum) in (first_row..).zip(sums) {
            // Two totals take turns, so that each addition need not wait for the one before.
            let mut totals = [V::splat(0.0); 2];
            decoder.for_each_vector::<V>(
                row * x.len()..(row + 1) * x.len(),
                #[inline(always)]
                |column, values| {
                    // SAFETY: the vector lies within the row, which is as long as `x`.
                    let x = unsafe { V::load(x.as_ptr().add(column)) };
                    totals = [totals[1], values.mul_add(x, totals[0])];
                },
            );
            *sum = (totals[0] + totals[1]).lane_sum().first();
        }
    }
}
