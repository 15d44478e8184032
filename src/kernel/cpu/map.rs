//! Runs an elementwise kernel, tile by tile.

use candle_core::{DType, Result};

use super::loops::{Loop, Span};
use super::memory::Buffers;
use super::simd::{InstructionSet, MAX_LANES, SingleVector, Vectorised};
use super::stage::{Compute, Scratch, Tile};
use super::threads;
use crate::kernel::geometry::{Geometry, Role};
use crate::kernel::launch::Job;
use crate::kernel::noise;
use crate::kernel::program::MAX_OPERANDS;

/// The elements in a tile that is staged. A few such blocks fit in the first-level cache.
const STAGED_TILE: usize = 2048;
/// The elements in a tile that is used where it lies.
const DIRECT_TILE: usize = 8192;
/// The rows and columns of a tile of a transposed operand.
const TRANSPOSED_TILE: (usize, usize) = (64, 64);
/// Below this many elements, waking the other threads costs more than it saves.
const PARALLEL_FROM: usize = 32768;

pub fn run<T: Compute>(job: &Job, buffers: &Buffers, plain: Loop<T>, bf16: Option<Loop<T>>) -> Result<()> {
    let geometry = &job.geometry;
    let instructions = InstructionSet::current()?;
    let lies_as = |dtype| geometry.operands.iter().all(|o| o.dtype == dtype && o.column_stride() == 1);
    let long_rows = geometry.columns() >= 8 * MAX_LANES || geometry.rows() == 1;
    let (body, dtype) = match bf16 {
        Some(body) if long_rows && lies_as(DType::BF16) => (body, DType::BF16),
        _ => (plain, T::DTYPE),
    };
    let (height, width) = tile_shape(geometry, long_rows, lies_as(dtype) && !job.kernel.random);

    let (plane, columns) = (geometry.rows_per_plane(), geometry.columns());
    let (down, across) = (plane.div_ceil(height), columns.div_ceil(width));
    let tasks = geometry.rows() / plane * down * across;
    threads::spread(job.name, tasks, geometry.rows() * columns >= PARALLEL_FROM, &|tasks| {
        let mut worker =
            Worker { job, buffers, body, dtype, span: T::span(job, instructions), scratch: Scratch::new() };
        for task in tasks {
            let (band, column) = (task / across, task % across * width);
            let row = band % down * height;
            // SAFETY: `Buffers` checked the bounds, and each tile belongs to one task.
            unsafe {
                worker.tile(band / down * plane + row, column, height.min(plane - row), width.min(columns - column))
            };
        }
    })
}

fn tile_shape(geometry: &Geometry, long_rows: bool, direct: bool) -> (usize, usize) {
    let transposed = geometry.operands.iter().any(|o| (1..o.column_stride()).contains(&o.row_stride()));
    if transposed {
        TRANSPOSED_TILE
    } else if long_rows {
        (1, if direct { DIRECT_TILE } else { STAGED_TILE })
    } else {
        (STAGED_TILE / geometry.columns(), geometry.columns())
    }
}

struct Worker<'a, T> {
    job: &'a Job,
    buffers: &'a Buffers<'a>,
    body: Loop<T>,
    /// What `body` reads and writes.
    dtype: DType,
    span: Span<T>,
    scratch: Scratch<T>,
}

impl<T: Compute> Worker<'_, T> {
    /// # Safety
    /// The tile must lie within one plane of the geometry, and no other thread may have it.
    unsafe fn tile(&mut self, row: usize, column: usize, rows: usize, columns: usize) {
        let (geometry, instructions) = (&self.job.geometry, self.span.instructions);
        let length = rows * columns;
        let mut staged_outputs = [None; MAX_OPERANDS];
        for (index, operand) in geometry.operands.iter().enumerate() {
            let (dtype, row_stride, column_stride) = (operand.dtype, operand.row_stride(), operand.column_stride());
            let start = self.buffers.address(index, dtype, geometry.row_offset(operand, row) + column * column_stride);
            let tile = Tile { start, dtype, rows, columns, row_stride, column_stride };
            if dtype == self.dtype && tile.is_contiguous() {
                self.span.operands[index] = start.cast();
                continue;
            }
            self.span.operands[index] = self.scratch.block(index, length);
            if operand.role == Role::Input {
                // SAFETY: the tile is in bounds and the block is its size.
                unsafe { tile.gather(self.span.operands[index], instructions) };
            } else {
                staged_outputs[index] = Some(tile);
            }
        }
        if self.job.kernel.random {
            self.draw(row, column, rows, columns);
        }
        // SAFETY: every operand now points to `length` contiguous elements of `self.dtype`.
        unsafe {
            self.run_body(length);
            for (tile, block) in staged_outputs.iter().zip(self.span.operands) {
                tile.inspect(|tile| tile.scatter(block, instructions));
            }
        }
    }

    /// Fills the operand after the last with each element's draw.
    fn draw(&mut self, row: usize, column: usize, rows: usize, columns: usize) {
        let (operand, row_length) = (self.span.operand_count, self.job.geometry.columns());
        let block = self.scratch.block(operand, rows * columns + MAX_LANES);
        self.span.operands[operand] = block;
        let (runs, length) = if columns == row_length { (1, rows * columns) } else { (rows, columns) };
        for run in 0..runs {
            let first = ((row + run) * row_length + column) as u64;
            self.span.instructions.run(Draws {
                key: self.job.noise_key,
                first,
                length,
                to: block.wrapping_add(run * length),
            });
        }
    }

    /// The tail goes through the same vector code, padded, so no result depends on its position.
    unsafe fn run_body(&self, length: usize) {
        let whole = length - length % MAX_LANES;
        // SAFETY: the caller vouches for `length` elements, and the padded copies hold `MAX_LANES`.
        unsafe {
            (self.body)(&Span { columns: whole, ..self.span });
            if whole == length {
                return;
            }
            let size = self.dtype.size_in_bytes();
            let (skip, bytes) = (whole * size, (length - whole) * size);
            let mut padded = [[T::default(); MAX_LANES]; MAX_OPERANDS];
            let copies = padded.each_mut().map(|copy| copy.as_mut_ptr());
            let operands = &self.job.geometry.operands;
            let is_output = |index: usize| operands.get(index).is_some_and(|operand| operand.role == Role::Output);
            let tail = |index: usize| self.span.operands[index].cast::<u8>().add(skip);
            let count = operands.len() + usize::from(self.job.kernel.random);
            for index in (0..count).filter(|&index| !is_output(index)) {
                tail(index).copy_to_nonoverlapping(copies[index].cast(), bytes);
            }
            (self.body)(&Span { columns: MAX_LANES, operands: copies, ..self.span });
            for index in (0..count).filter(|&index| is_output(index)) {
                tail(index).copy_from_nonoverlapping(copies[index].cast(), bytes);
            }
        }
    }
}

/// Writes the draws for `length` elements from `first` on, and up to a vector more, which `to` has room for.
struct Draws<T> {
    key: u64,
    first: u64,
    length: usize,
    to: *mut T,
}

impl<T: Compute> Vectorised for Draws<T> {
    #[inline(always)]
    fn run<V: SingleVector>(self) {
        let [low, high] = noise::words(self.key);
        let key = [V::Bits::from(low), V::Bits::from(high)];
        let mut done = 0;
        while done < self.length {
            let [low, high] = noise::words(self.first + done as u64);
            let mut draws = [0f32; MAX_LANES];
            // SAFETY: `draws` holds any vector, and `to` has room for one past `length`.
            unsafe {
                noise::uniform::<V>(key, [V::counting_from(low), V::Bits::from(high)]).store(draws.as_mut_ptr());
                for lane in 0..V::LANES {
                    self.to.add(done + lane).write(draws[lane].into());
                }
            }
            // Lanes past a carry into the high word are drawn again.
            done += (V::LANES as u64).min((1 << 32) - u64::from(low)) as usize;
        }
    }
}
