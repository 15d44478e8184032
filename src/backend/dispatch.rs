//! Hands a job to its device's driver.

use candle_core::{Device, Result, Storage};

use super::cpu;
#[cfg(any(feature = "cuda", feature = "metal"))]
use super::gpu;
use super::job::Job;
use super::kernel::Kernel;
#[cfg(any(test, feature = "cuda", feature = "metal"))]
use super::stand_in;
use crate::tensor::StorageMut;

pub(super) fn dispatch(
    job: &Job,
    kernel: &Kernel,
    device: &Device,
    read: &[&Storage],
    written: &mut [StorageMut],
) -> Result<()> {
    match device {
        #[cfg(any(test, feature = "cuda", feature = "metal"))]
        Device::Cpu if crate::tensor::Backend::of(device).is_gpu() => stand_in::run(job, kernel, read, written),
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

/// Compiles for `device` each kernel that `work` would launch there, and gives each one's outcome. The tensors of `work`
/// are on the CPU, which computes their values: nothing runs on the GPU.
#[cfg_attr(not(any(feature = "cuda", feature = "metal")), expect(unused_variables))]
pub fn compile_kernels(device: &Device, work: impl FnOnce()) -> Result<Vec<Result<()>>> {
    match device.clone() {
        Device::Cpu => Ok(Vec::new()),
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => Ok(stand_in::rehearse(
            gpu::plan::Dialect::Cuda,
            move |job, tracer, variant| gpu::cuda::compiled(job, tracer, variant, &device).map(drop),
            work,
        )),
        #[cfg(feature = "metal")]
        Device::Metal(device) => Ok(stand_in::rehearse(
            gpu::plan::Dialect::Metal,
            move |job, tracer, variant| gpu::metal::compiled(job, tracer, variant, &device).map(drop),
            work,
        )),
        #[cfg(not(feature = "cuda"))]
        Device::Cuda(_) => Err(missing_feature("compile_kernels", "cuda")),
        #[cfg(not(feature = "metal"))]
        Device::Metal(_) => Err(missing_feature("compile_kernels", "metal")),
    }
}

/// A program can turn on a GPU feature for candle and not for this crate.
#[cfg(not(all(feature = "cuda", feature = "metal")))]
fn missing_feature(name: &str, feature: &str) -> candle_core::Error {
    candle_core::Error::msg(format!("{name}: to run on this GPU, turn on the `{feature}` feature of candle-layers"))
}
