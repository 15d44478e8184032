//! The CPU back end.

mod across;
mod attention;
mod body;
mod conv;
mod draws;
mod finite;
mod folds;
mod format;
mod halves;
mod lane_rows;
mod loops;
mod map;
mod matmul;
mod matrices;
mod memory;
mod microkernel;
mod passes;
mod pick;
mod registers;
mod rows;
mod simd;
mod stage;
mod table;
mod table_loops;
mod threads;
mod transpose;
mod vector;
mod window;

use candle_core::{Result, Storage};

use crate::backend::job::Job;
use crate::tensor::StorageMut;
pub use attention::{add_attention_gradients, attend};
pub use conv::{convolve, correlate};
pub use finite::first_not_finite;
pub use loops::Loops;
pub use matmul::{Addend, matmul};
pub use pick::{Picker, Spacing};
#[cfg(feature = "testing")]
pub use simd::InstructionSet;
pub use table::{FormulaLength, Tabulated};
pub use threads::side_by_side;
pub use window::run_window;

pub fn run(job: &Job, loops: &Loops, read: &[&Storage], written: &mut [StorageMut]) -> Result<()> {
    let buffers = memory::Buffers::new(job, read, written)?;
    let is_simd = simd::InstructionSet::current()?.is_simd();
    match (job.by_rows, job.computes_in_f64()) {
        (false, false) => map::run_in_f32(job, &buffers, loops),
        (false, true) => map::run(job, &buffers, body::Body::plain(loops.in_f64)),
        (true, false) => match loops.across.filter(|_| is_simd && job.geometry.columns() <= across::LONGEST_ROW) {
            Some(body) => across::run(job, &buffers, body),
            None => rows::run(job, &buffers, loops.in_f32),
        },
        (true, true) => rows::run(job, &buffers, loops.in_f64),
    }
}
