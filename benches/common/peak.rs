//! The most that the cores can compute, and the fastest that they can read.

use std::hint::black_box;
use std::time::Instant;

use candle_layers::testing::InstructionSet;
use pulp::{Simd, WithSimd};

use super::threads;

const TRIES: usize = 20;

/// In f32, on all threads at once.
pub fn operations_per_second(set: super::Simd) -> f64 {
    best_rate(set.instructions, |_| MultiplyAdds)
}

/// Each thread reads its share of `values`.
pub fn bytes_per_second(set: super::Simd, values: &[f32]) -> f64 {
    let shares = Vec::from_iter(values.chunks(values.len().div_ceil(threads())));
    best_rate(set.instructions, |thread| Read(shares[thread]))
}

/// The most that all threads' `work` gives in a second, over some tries.
fn best_rate<W: WithSimd<Output = f64>>(instructions: InstructionSet, work: impl Fn(usize) -> W + Sync) -> f64 {
    let measure = |_| {
        let amounts = std::sync::Mutex::new(0.0);
        let start = Instant::now();
        candle_core::utils::barrier_pool().execute(|thread| {
            let amount = dispatch(instructions, work(thread));
            *amounts.lock().expect("nothing panics") += amount;
        });
        amounts.into_inner().expect("nothing panics") / start.elapsed().as_secs_f64()
    };
    (0..TRIES).map(measure).fold(0.0, f64::max)
}

fn dispatch(instructions: InstructionSet, work: impl WithSimd<Output = f64>) -> f64 {
    match instructions {
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx2(_) => Simd::vectorize(pulp::x86::V3::try_new().expect("the CPU has it"), work),
        _ => pulp::Arch::new().dispatch(work),
    }
}

struct MultiplyAdds;

impl WithSimd for MultiplyAdds {
    /// The operations that it did.
    type Output = f64;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> f64 {
        /// Enough separate sums to keep two units of any latency busy.
        const SUMS: usize = 12;
        const ROUNDS: usize = 1 << 23;
        let factor = simd.splat_f32s(black_box(0.5));
        let mut sums = black_box([factor; SUMS]);
        for _ in 0..ROUNDS {
            for index in 0..SUMS {
                sums[index] = simd.mul_add_f32s(sums[index], factor, factor);
            }
        }
        black_box(sums);
        (2 * ROUNDS * SUMS * S::F32_LANES) as f64
    }
}

struct Read<'a>(&'a [f32]);

impl WithSimd for Read<'_> {
    /// The bytes that it read.
    type Output = f64;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> f64 {
        /// One run at a time would leave much of the bandwidth unused.
        const RUNS: usize = 4;
        let (vectors, _) = S::as_simd_f32s(self.0);
        let length = vectors.len() / RUNS;
        let runs: [_; RUNS] = std::array::from_fn(|run| &vectors[run * length..][..length]);
        let mut sums = [simd.splat_f32s(0.0); RUNS];
        for index in 0..length {
            for run in 0..RUNS {
                sums[run] = simd.add_f32s(sums[run], runs[run][index]);
            }
        }
        black_box(sums);
        (RUNS * size_of_val(runs[0])) as f64
    }
}
