//! Hands a launch to its device's driver.

use candle_core::{Device, Result, Storage};

#[cfg(any(feature = "cuda", feature = "metal"))]
use super::gpu;
#[cfg(any(test, feature = "cuda", feature = "metal"))]
use super::stand_in;
use super::work::Work;
use crate::tensor::StorageMut;

pub(super) fn dispatch(work: &dyn Work, device: &Device, read: &[&Storage], written: &mut [StorageMut]) -> Result<()> {
    match device {
        #[cfg(any(test, feature = "cuda", feature = "metal"))]
        Device::Cpu if crate::tensor::Backend::of(device).is_gpu() => stand_in::run(work, read, written),
        Device::Cpu => work.run_on_cpu(read, written),
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => gpu::cuda::run(work, device, read, written),
        #[cfg(feature = "metal")]
        Device::Metal(device) => gpu::metal::run(work, device, read, written),
        #[cfg(not(feature = "cuda"))]
        Device::Cuda(_) => Err(missing_feature(work.name(), "cuda")),
        #[cfg(not(feature = "metal"))]
        Device::Metal(_) => Err(missing_feature(work.name(), "metal")),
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
            move |work, variant| gpu::cuda::compiled(work, variant, &device).map(drop),
            work,
        )),
        #[cfg(feature = "metal")]
        Device::Metal(device) => Ok(stand_in::rehearse(
            gpu::plan::Dialect::Metal,
            move |work, variant| gpu::metal::compiled(work, variant, &device).map(drop),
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
