//! Hands a job to its device's driver.

use candle_core::{Device, Result, Storage};

use super::cpu;
#[cfg(any(test, feature = "cuda", feature = "metal"))]
use super::gpu;
use super::job::Job;
use super::kernel::Kernel;
use crate::tensor::StorageMut;

pub(super) fn dispatch(
    job: &Job,
    kernel: &Kernel,
    device: &Device,
    read: &[&Storage],
    written: &mut [StorageMut],
) -> Result<()> {
    match device {
        #[cfg(test)]
        Device::Cpu if gpu::emulator::is_active() => gpu::emulator::run(job, &kernel.gpu, read, written),
        Device::Cpu => cpu::run(job, &kernel.cpu, read, written),
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => gpu::cuda::run(job, &kernel.gpu, device, read, written),
        #[cfg(feature = "metal")]
        Device::Metal(device) => gpu::metal::run(job, &kernel.gpu, device, read, written),
        #[cfg(not(feature = "cuda"))]
        Device::Cuda(_) => Err(missing_feature(job.name, "cuda")),
        #[cfg(not(feature = "metal"))]
        Device::Metal(_) => Err(missing_feature(job.name, "metal")),
    }
}

/// A program can turn on a GPU feature for candle and not for this crate.
#[cfg(not(all(feature = "cuda", feature = "metal")))]
fn missing_feature(name: &str, feature: &str) -> candle_core::Error {
    candle_core::Error::msg(format!("{name}: to run on this GPU, turn on the `{feature}` feature of candle-layers"))
}
