//! The CPU back end.
//!
//! [`run`] takes a formula's launch to a driver. That cuts it into tiles, spreads those over `threads`, and calls the
//! formula's loop on each:
//!
//! - `map` drives elementwise formulas, `rows` those over rows, and `short_rows` those over many short rows.
//!   `contiguous` is a short way into `map`, and `reduce` sums its results as they come. `worker` runs one tile.
//! - `loops` has the only code that is compiled for each formula. It runs over contiguous rows. `passes` and
//!   `lane_rows` are its two ways through a row formula, and `table` its lookup for half types.
//! - `stage` copies any other layout or dtype to and from such rows, by `halves` and `transposed_tiles`.
//! - `simd` chooses the instruction set, and `registers` makes a `vector` of its registers.
//!
//! [`matmul()`], [`convolve`], [`correlate`], [`attend`], [`run_window`] and [`run_quantized`] are written by hand.
//! Convolutions and attention share `microkernel`, which `pairs` runs on bf16.
//! [`run_lines`] has `indexed`, `reverse`, `scan` and `sort`.

mod attention;
mod body;
mod contiguous;
mod conv;
mod draws;
mod finite;
mod folds;
mod format;
mod halves;
mod ids;
mod indexed;
mod lane_rows;
mod lookup;
mod loops;
mod map;
mod matmul;
mod matrices;
mod memory;
mod microkernel;
mod pairs;
mod passes;
mod quantized;
mod reduce;
mod registers;
mod reverse;
mod rows;
mod scan;
mod short_rows;
mod simd;
mod sort;
mod stage;
mod strips;
mod table;
mod table_loops;
mod threads;
mod transpose;
mod transposed_tiles;
mod vector;
mod window;
mod worker;

use candle_core::{Result, Storage};

use crate::backend::job::Job;
use crate::backend::lines::job::{LineJob, Walk};
use crate::tensor::StorageMut;
pub use attention::{add_attention_gradients, attend};
pub use contiguous::map_contiguous;
pub use conv::{convolve, correlate, pairing};
pub use finite::first_not_finite;
pub use ids::are_all_below;
pub use loops::Loops;
pub use matmul::{Addend, QuantizedFactor, matmul, quantized_matmul};
pub use quantized::{Grid, pack, run_quantized};
#[cfg(feature = "testing")]
pub use simd::InstructionSet;
pub use table::{FormulaLength, Tabulated};
pub use threads::parallel_launches;
pub use window::run_window;

pub fn run(job: &Job, loops: &Loops, read: &[&Storage], written: &mut [StorageMut]) -> Result<()> {
    let geometry = &job.geometry;
    let buffers = memory::Buffers::new(job.name, geometry, |operand| geometry.last_offset(operand), read, written)?;
    match job.reduction {
        Some(pass) if job.computes_in_f64() => return reduce::run(job, pass, &buffers, loops.in_f64),
        Some(pass) => return reduce::run(job, pass, &buffers, loops.in_f32),
        None => {}
    }
    let instructions = simd::InstructionSet::current()?;
    let has_short_rows = || instructions.is_simd() && job.geometry.columns() <= short_rows::LONGEST_ROW;
    match (job.by_rows, job.computes_in_f64()) {
        (false, false) => map::run_in_f32(job, &buffers, loops, instructions),
        (false, true) => map::run(job, &buffers, body::Body::plain(loops.in_f64), instructions),
        (true, false) => match loops.short_rows.filter(|_| has_short_rows()) {
            Some(body) => short_rows::run(job, &buffers, body),
            None => rows::run(job, &buffers, loops.in_f32),
        },
        (true, true) => rows::run(job, &buffers, loops.in_f64),
    }
}

pub fn run_lines(job: &LineJob, read: &[&Storage], written: &mut [StorageMut]) -> Result<()> {
    let buffers = memory::Buffers::new(job.name, &job.geometry, |operand| job.last_offset(operand), read, written)?;
    match job.walk {
        Walk::Indexed(access, table) => indexed::run(job, access, table, &buffers),
        Walk::Scan { is_reversed } => scan::run(job, is_reversed, &buffers),
        Walk::Reverse => reverse::run(job, &buffers),
        Walk::Sort(pass) => sort::run(job, pass, &buffers),
    }
}
