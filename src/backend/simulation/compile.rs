//! Compiles a GPU's kernels before they are needed.

use std::num::NonZero;
use std::sync::Mutex;

use candle_core::{Device, Result};

use super::dry_run::{KernelSource, dry_run};
use crate::backend::gpu::plan::{Dialect, Variant};
use crate::tensor::lock;

/// Compiles for `device`, on all cores, each kernel that `work` would launch there, and gives each one's outcome.
///
/// The tensors of `work` are on the CPU, which computes their values: nothing runs on the GPU.
pub fn compile_kernels(device: &Device, work: impl FnOnce()) -> Vec<Result<()>> {
    let dialect = match device {
        Device::Cpu => return Vec::new(),
        Device::Cuda(_) => Dialect::Cuda,
        Device::Metal(_) => Dialect::Metal,
    };
    let ((), kernels) = dry_run(dialect, work);
    let queue = Mutex::new(kernels.into_iter());
    let next = || lock(&queue).next();
    let outcomes = Mutex::new(Vec::new());
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, NonZero::get) {
            scope.spawn(|| {
                while let Some((variant, kernel)) = next() {
                    let outcome = compile(device, &variant, kernel);
                    lock(&outcomes).push(outcome);
                }
            });
        }
    });
    std::mem::take(&mut lock(&outcomes))
}

#[cfg_attr(not(any(feature = "cuda", feature = "metal")), expect(unused_variables))]
fn compile(device: &Device, variant: &Variant, KernelSource { name, text }: KernelSource) -> Result<()> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => crate::backend::gpu::cuda::compiled(name, variant, || Ok(text), device).map(drop),
        #[cfg(feature = "metal")]
        Device::Metal(device) => crate::backend::gpu::metal::compiled(name, variant, || Ok(text), device).map(drop),
        _ => candle_core::bail!("{name}: this build has no compiler for {:?}", device.location()),
    }
}
