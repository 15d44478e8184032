//! Runs a row formula on many short rows at once, one in each lane.
//!
//! Along a row of ten classes, most lanes would idle, and most of the time would go to summing them.

use candle_core::Result;

use super::loops::Loop;
use super::memory::Buffers;
use super::rows::Band;
use super::simd::InstructionSet;
use super::stage::{Scratch, Tile};
use super::threads;
use crate::backend::job::Job;

/// Rows up to this long take this path. It sums in another order, so the choice must not depend on the number of rows.
pub const LONGEST_ROW: usize = 32;
const ROWS_IN_A_BAND: usize = 256;
const PARALLEL_FROM: usize = 16384;

/// The job must have no column sums. The span that `body` gets holds each operand transposed.
pub fn run(job: &Job, buffers: &Buffers, body: Loop<f32>) -> Result<()> {
    let geometry = &job.geometry;
    let columns = geometry.columns();
    let plane = geometry.rows_per_plane();
    let bands_per_plane = plane.div_ceil(ROWS_IN_A_BAND);
    let instructions = InstructionSet::current()?;

    let tasks = geometry.rows() / plane * bands_per_plane;
    threads::parallel_for(job.name, tasks, geometry.rows() * columns >= PARALLEL_FROM, &|tasks| {
        let mut scratch = Scratch::new();
        for task in tasks {
            let row_in_plane = task % bands_per_plane * ROWS_IN_A_BAND;
            let first_row = task / bands_per_plane * plane + row_in_plane;
            let rows = ROWS_IN_A_BAND.min(plane - row_in_plane);
            let mut band = Band::<f32>::new(job, instructions, rows, columns);
            for (index, operand) in geometry.operands.iter().enumerate() {
                let step = operand.column_stride();
                let tile = Tile {
                    start: buffers.address(index, operand.dtype, geometry.row_offset(operand, first_row)),
                    dtype: operand.dtype,
                    rows: if step == 0 { 1 } else { columns },
                    columns: rows,
                    row_stride: step,
                    column_stride: operand.row_stride(),
                };
                // SAFETY: `Buffers` checked the bounds.
                unsafe { band.set_operand(index, operand.role, tile, &mut scratch) };
            }
            // SAFETY: every operand is set, and each band belongs to one task.
            unsafe { band.run(body) };
        }
    })
}
