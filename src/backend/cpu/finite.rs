//! Looks through many tensors for NaN and infinity, in one turn of the thread pool.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use candle_core::{DType, Result, Storage, Tensor, bail};

use super::memory::CACHE_LINE;
use super::simd::InstructionSet;
use super::threads;
use super::vector::{F32Vector, Vectorised};
use crate::tensor::bytes::run_of;
use crate::tensor::{check_float, read_storages};

/// With fewer bytes, one thread is faster.
const PARALLEL_FROM: usize = 1 << 17;

/// The index of the first that holds one. They must be contiguous.
pub fn first_not_finite(tensors: &[Tensor]) -> Result<Option<usize>> {
    const NAME: &str = "is_finite";
    let instructions = InstructionSet::current()?;
    let guards = read_storages(&Vec::from_iter(tensors));
    let mut runs = Vec::new();
    for (tensor, storage) in tensors.iter().zip(&guards) {
        check_float(NAME, tensor.dtype())?;
        let Storage::Cpu(storage) = &**storage else { bail!("{NAME}: a tensor is not on the CPU") };
        runs.push(run_of(storage, tensor.layout(), tensor.dtype())?);
    }

    // An optimiser goes on to read the tensors in order, and each thread its share of each. So each thread scans those
    // shares from the last, which leaves the first in its caches.
    let first = AtomicUsize::new(usize::MAX);
    let shares =
        if runs.iter().map(|bytes| bytes.len()).sum::<usize>() >= PARALLEL_FROM { threads::count() } else { 1 };
    threads::parallel_for(NAME, shares, true, &|tasks| {
        for share in tasks {
            for (index, run) in runs.iter().enumerate().rev() {
                let length = run.len().div_ceil(shares).max(1).next_multiple_of(CACHE_LINE);
                let bytes = run.chunks(length).nth(share).unwrap_or(&run[..0]);
                let mut found = false;
                instructions.run(Scan { bytes, dtype: tensors[index].dtype(), found: &mut found });
                if found {
                    first.fetch_min(index, Relaxed);
                }
            }
        }
    })?;
    Ok(Some(first.into_inner()).filter(|&index| index < tensors.len()))
}

struct Scan<'a> {
    bytes: &'a [u8],
    dtype: DType,
    found: &'a mut bool,
}

impl Vectorised for Scan<'_> {
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        *self.found = match self.dtype {
            DType::F64 => has_full_exponent(self.bytes, f64::INFINITY.to_bits()),
            DType::F16 => has_full_exponent(self.bytes, half::f16::INFINITY.to_bits()),
            DType::BF16 => has_full_exponent(self.bytes, half::bf16::INFINITY.to_bits()),
            _ => has_full_exponent(self.bytes, f32::INFINITY.to_bits()),
        };
    }
}

/// A maximum of integers, which the compiler vectorises.
#[inline(always)]
fn has_full_exponent<T: bytemuck::Pod + Ord + std::ops::BitAnd<Output = T>>(bytes: &[u8], exponent: T) -> bool {
    // One run at a time would leave most of the memory's bandwidth unused.
    const RUNS: usize = 4;
    let all: &[T] = bytemuck::cast_slice(bytes);
    let length = all.len() / RUNS;
    let runs: [&[T]; RUNS] = std::array::from_fn(|run| &all[run * length..][..length]);
    let mut largest = T::zeroed();
    for index in 0..length {
        for run in runs {
            largest = largest.max(run[index] & exponent);
        }
    }
    largest == exponent || all[RUNS * length..].iter().any(|&bits| bits & exponent == exponent)
}
