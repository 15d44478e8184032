//! Sorts the positions of each line by their keys.

use candle_core::{DType, Error, Result, WithDType};

use super::memory::Buffers;
use super::strips::Strips;
use super::threads;
use crate::backend::lines::job::{LineJob, SortPass};
use crate::tensor::{check_room, compute_dtype};

const ELEMENTS_IN_A_TASK: usize = 2048;

pub fn run(job: &LineJob, pass: SortPass, buffers: &Buffers) -> Result<()> {
    let geometry = &job.geometry;
    let strips = Strips { geometry, buffers, width: ELEMENTS_IN_A_TASK.div_ceil(geometry.columns()) };
    // Each thread holds up to twice what it keeps of a line, as two words for each key.
    let words = 2 * geometry.columns().min(2 * pass.kept) * threads::count().min(strips.count());
    check_room(words, compute_dtype(job.dtype())).map_err(|cause| Error::msg(format!("{}: {cause}", job.name)))?;
    let sort = match job.dtype() {
        DType::F64 => sort::<f64, u128>,
        DType::F32 => sort::<f32, u64>,
        DType::F16 => sort::<half::f16, u64>,
        _ => sort::<half::bf16, u64>,
    };
    // SAFETY: `Buffers` checked the bounds, and each strip belongs to one task.
    threads::parallel_for(job.name, strips.count(), true, &|tasks| unsafe { sort(strips, pass, tasks) })
}

/// An integer with a key in its high bits and a position in its low ones, so that plain comparisons make a stable sort.
trait Entry: Copy + Ord {
    /// The key is neither −0 nor a negative NaN.
    fn new(key: f64, is_descending: bool, position: u32) -> Self;
    fn position(self) -> u32;
}

macro_rules! entry {
    ($entry:ty, $float:ty, $signed:ty) => {
        impl Entry for $entry {
            #[inline(always)]
            fn new(key: f64, is_descending: bool, position: u32) -> Self {
                let bits = (key as $float).to_bits() as $signed;
                // The bits of a negative float count the wrong way.
                let ascending = if bits < 0 { !bits } else { bits ^ <$signed>::MIN };
                let rank = if is_descending { !ascending } else { ascending };
                Self::from(rank.cast_unsigned()) << u32::BITS | Self::from(position)
            }

            fn position(self) -> u32 {
                self as u32
            }
        }
    };
}

entry!(u64, f32, i32);
entry!(u128, f64, i64);

/// # Safety
/// The operands must be in bounds, and no other thread may have the strips.
unsafe fn sort<T: WithDType, E: Entry>(strips: Strips, pass: SortPass, tasks: threads::Tasks) {
    let mut entries = Vec::new();
    for strip in tasks {
        let (first_line, lines) = strips.lines(strip);
        let keys = strips.operand::<T>(0, first_line);
        let order = strips.operand::<u32>(strips.geometry.operands.len() - 1, first_line);
        for line in 0..lines {
            let entry = |position| {
                // SAFETY: passed on to the caller.
                let key = unsafe { keys.at(line, position).read() }.to_f64();
                E::new(if key.is_nan() { f64::NAN } else { key + 0.0 }, pass.is_descending, position as u32)
            };
            keep_least(&mut entries, (0..strips.geometry.columns()).map(entry), pass.kept);
            entries.chunks_mut(pass.run).for_each(<[E]>::sort_unstable);
            for (rank, entry) in entries.iter().enumerate() {
                // SAFETY: passed on to the caller.
                unsafe { order.at(line, rank).write(entry.position()) };
            }
        }
    }
}

/// Replaces the `kept` entries by the `count` least of `all`, in any order.
fn keep_least<E: Entry>(kept: &mut Vec<E>, mut all: impl Iterator<Item = E>, count: usize) {
    let room = 2 * count + 32;
    let cut = |kept: &mut Vec<E>| {
        let (_, &mut bound, _) = kept.select_nth_unstable(count - 1);
        kept.truncate(count);
        bound
    };
    kept.clear();
    kept.extend(all.by_ref().take(room));
    while kept.len() > count {
        // Nearly all of the later entries fall at this one comparison.
        let bound = cut(kept);
        kept.extend(all.by_ref().filter(|&entry| entry < bound).take(room - count));
    }
}
