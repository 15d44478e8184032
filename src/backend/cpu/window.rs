//! Runs the window kernel: hands out pixels, and converts half types.

use candle_core::{Result, Storage, bail};

use super::folds::{Operands, Pixels};
use super::memory::bytes_in;
use super::simd::InstructionSet;
use super::stage::{Compute, Tile};
use super::threads;
use crate::backend::window::job::WindowJob;
use crate::tensor::{StorageMut, reserve};

/// About how many terms a task folds.
const TERMS_IN_A_TASK: usize = 1 << 15;

pub fn run_window(job: &WindowJob, read: &[&Storage], written: &mut [StorageMut]) -> Result<()> {
    let instructions = InstructionSet::current()?;
    if job.computes_in_f64() {
        run::<f64>(job, read, written, instructions, |pixels| pixels.fold::<f64>())
    } else {
        run::<f32>(job, read, written, instructions, |pixels| instructions.run(pixels))
    }
}

fn run<T: Compute>(
    job: &WindowJob,
    read: &[&Storage],
    written: &mut [StorageMut],
    instructions: InstructionSet,
    fold: impl Fn(Pixels<T>) + Sync,
) -> Result<()> {
    let bytes = job.read.iter().zip(read).map(|(buffer, storage)| bytes_in(job.name, buffer, storage));
    let bytes: Vec<&[u8]> = bytes.collect::<Result<_>>()?;
    let mut copies = Vec::new();
    // The tile's own elements if they are `T`, and otherwise room for them as `T`.
    let mut as_computed = |tile: Tile| -> Result<*mut T> {
        if tile.dtype == T::DTYPE {
            return Ok(tile.start.cast());
        }
        let mut copy = reserve::<T>(tile.columns)?;
        let start = copy.as_mut_ptr();
        copies.push(copy);
        Ok(start)
    };

    // Floats follow the table's starts and taps.
    let mut floats = [std::ptr::null::<T>(); 4];
    for ((buffer, bytes), float) in job.read.iter().zip(&bytes).skip(2).zip(&mut floats) {
        let tile = Tile::run(bytes.as_ptr().cast_mut(), buffer.dtype, buffer.length);
        let values = as_computed(tile)?;
        if tile.dtype != T::DTYPE {
            // SAFETY: the bytes are the tile's, and the copy is its size.
            unsafe { tile.gather(values, instructions) };
        }
        *float = values;
    }
    let elements = job.pixels() * job.channels;
    let mut outputs = [std::ptr::null_mut::<T>(); 2];
    let mut to_round = Vec::new();
    for ((storage, &dtype), output) in written.iter_mut().zip(&job.written).zip(&mut outputs) {
        let wanted_bytes = elements * dtype.size_in_bytes();
        let Some((start, _)) = storage.host_bytes().filter(|(_, bytes)| *bytes == wanted_bytes) else {
            bail!("{}: an output doesn't fit the window", job.name)
        };
        let tile = Tile::run(start, dtype, elements);
        *output = as_computed(tile)?;
        if dtype != T::DTYPE {
            to_round.push((tile, *output));
        }
    }

    let [weights, source, partner, bias] = floats;
    let starts = bytemuck::cast_slice(bytes[0]);
    let taps = bytemuck::cast_slice(bytes[1]);
    let operands = Operands { starts, taps, weights, source, partner, bias, outputs };
    let terms_in_a_pixel = job.channels.saturating_mul(job.most_taps.max(1));
    let per_task = (TERMS_IN_A_TASK / terms_in_a_pixel).max(1);
    threads::parallel_for(job.name, job.pixels().div_ceil(per_task), true, &|tasks| {
        let mut outer_taps = Vec::new();
        for task in tasks {
            let range = task * per_task..job.pixels().min((task + 1) * per_task);
            // SAFETY: the job vouches for the table, the buffers have its lengths, and each pixel belongs to one task.
            fold(unsafe { Pixels::new(job, &operands, range, &mut outer_taps) });
        }
    })?;
    for (tile, values) in to_round {
        // SAFETY: the tile is an output, and its copy is filled.
        unsafe { tile.scatter(values, instructions) };
    }
    Ok(())
}
