//! Running sums. They are kept in f64, as PyTorch keeps them.

use candle_core::{DType, Result, WithDType};

use super::memory::Buffers;
use super::strips::{Strided, Strips};
use super::threads;
use crate::backend::lines::job::LineJob;

const PARALLEL_FROM: usize = 16384;
/// The lines that go side by side where they are neighbours in memory.
const WIDTH_ACROSS: usize = 256;
/// Elsewhere a few do, so that one's sum needn't wait for its last.
const WIDTH_ALONG: usize = 4;

pub fn run(job: &LineJob, is_reversed: bool, buffers: &Buffers) -> Result<()> {
    let width = if job.runs_across() { WIDTH_ACROSS } else { WIDTH_ALONG };
    let strips = Strips { geometry: &job.geometry, buffers, width };
    let scan = match job.dtype() {
        DType::F64 => scan::<f64>,
        DType::F32 => scan::<f32>,
        DType::F16 => scan::<half::f16>,
        _ => scan::<half::bf16>,
    };
    let is_large = job.geometry.rows() * job.geometry.columns() >= PARALLEL_FROM;
    threads::parallel_for(job.name, strips.count(), is_large, &|tasks| {
        // SAFETY: `Buffers` checked the bounds, and each strip belongs to one task.
        tasks.for_each(|strip| unsafe { scan(strips, strip, is_reversed) });
    })
}

/// # Safety
/// The operands must be in bounds, and no other thread may have the strip.
unsafe fn scan<T: WithDType>(strips: Strips, strip: usize, is_reversed: bool) {
    let (first_line, lines) = strips.lines(strip);
    let [terms, sums] = [0, 1].map(|operand| strips.operand::<T>(operand, first_line));
    let length = strips.geometry.columns();
    // SAFETY: passed on to the caller. A count that the compiler knows keeps the totals in registers.
    unsafe {
        match lines {
            1 => scan_with(&mut [0.0], [terms, sums], length, is_reversed),
            WIDTH_ALONG => scan_with(&mut [0.0; WIDTH_ALONG], [terms, sums], length, is_reversed),
            _ => scan_with(&mut [0.0; WIDTH_ACROSS][..lines], [terms, sums], length, is_reversed),
        }
    }
}

/// There is a total for each line.
#[inline(always)]
unsafe fn scan_with<T: WithDType>(
    totals: &mut [f64],
    [terms, sums]: [Strided<T>; 2],
    length: usize,
    is_reversed: bool,
) {
    for step in 0..length {
        let position = if is_reversed { length - 1 - step } else { step };
        for (line, total) in totals.iter_mut().enumerate() {
            // SAFETY: passed on to the caller.
            unsafe {
                *total += terms.at(line, position).read().to_f64();
                sums.at(line, position).write(T::from_f64(*total));
            }
        }
    }
}
