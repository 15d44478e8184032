//! The most that the cores can compute.

use std::time::Instant;

use pulp::Simd;

/// Enough separate sums to keep two units of any latency busy.
const SUMS: usize = 12;
const ROUNDS: usize = 1 << 23;

struct MultiplyAdds;

impl pulp::WithSimd for MultiplyAdds {
    /// The operations that it did.
    type Output = f64;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> f64 {
        let factor = simd.splat_f32s(std::hint::black_box(0.5));
        let mut sums = std::hint::black_box([factor; SUMS]);
        for _ in 0..ROUNDS {
            for index in 0..SUMS {
                sums[index] = simd.mul_add_f32s(sums[index], factor, factor);
            }
        }
        std::hint::black_box(sums);
        (2 * ROUNDS * SUMS * S::F32_LANES) as f64
    }
}

/// In f32, with the widest vectors, on `threads` at once: the best of some tries.
pub fn operations_per_second(threads: usize) -> f64 {
    let measure = |_| {
        let start = Instant::now();
        let operations: f64 = std::thread::scope(|scope| {
            let workers =
                Vec::from_iter((0..threads).map(|_| scope.spawn(|| pulp::Arch::new().dispatch(MultiplyAdds))));
            workers.into_iter().map(|worker| worker.join().expect("it can't panic")).sum()
        });
        operations / start.elapsed().as_secs_f64()
    };
    (0..20).map(measure).fold(0.0, f64::max)
}
