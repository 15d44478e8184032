//! Picks the device to compute on.

use std::str::FromStr;

use anyhow::{Context, Error, Result, bail};
use candle_core::Device;

use crate::console::Console;

/// `cpu`, `cuda` or `metal`, with an optional `:index`.
#[derive(Clone, Copy)]
pub enum DeviceName {
    Cpu,
    Cuda(Option<usize>),
    Metal(Option<usize>),
}

impl FromStr for DeviceName {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let (kind, index) = name.split_once(':').map_or((name, None), |(kind, index)| (kind, Some(index)));
        let index = index.map(str::parse).transpose().context("expected a number after the colon")?;
        match kind.to_ascii_lowercase().as_str() {
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(index)),
            "metal" | "mps" => Ok(Self::Metal(index)),
            _ => bail!("expected cpu, cuda or metal"),
        }
    }
}

/// With no name, a GPU if this build can use one. Each rank of a machine gets its own, while there are enough.
pub fn open(name: Option<DeviceName>, local_rank: usize, console: &Console) -> Result<Device> {
    let fall_back = |cause: Error| {
        console.note(format_args!("using the CPU: {cause}"));
        DeviceName::Cpu
    };
    let best = || match (cuda_count(), metal_count()) {
        (Ok(1..), _) => DeviceName::Cuda(None),
        (_, Ok(1..)) => DeviceName::Metal(None),
        (Err(cause), _) if cfg!(feature = "cuda") => fall_back(cause),
        (_, Err(cause)) if cfg!(feature = "metal") => fall_back(cause),
        _ => DeviceName::Cpu,
    };
    let pick = |index: Option<usize>, count: usize| match index.or(local_rank.checked_rem(count)) {
        Some(index) if index < count => Ok(index),
        _ => bail!("there is no such GPU; this machine has {count}"),
    };
    Ok(match name.unwrap_or_else(best) {
        DeviceName::Cpu => Device::Cpu,
        DeviceName::Cuda(index) => Device::new_cuda(pick(index, cuda_count()?)?)?,
        DeviceName::Metal(index) => Device::new_metal(pick(index, metal_count()?)?)?,
    })
}

pub fn describe(device: &Device) -> &'static str {
    match device {
        Device::Cpu => "the CPU",
        Device::Cuda(_) => "CUDA",
        Device::Metal(_) => "Metal",
    }
}

/// NVIDIA's GPUs have it from Ampere on.
pub fn has_bf16(device: &Device) -> Result<bool> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => Ok(device.cuda_stream().context().compute_capability()?.0 >= 8),
        _ => Ok(true),
    }
}

/// The bytes that a GPU can hold.
pub fn memory(device: &Device) -> Result<Option<u64>> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => Ok(Some(device.cuda_stream().context().mem_get_info()?.0 as u64)),
        #[cfg(feature = "metal")]
        Device::Metal(device) => Ok(Some(device.metal_device().recommended_max_working_set_size() as u64)),
        _ => Ok(None),
    }
}

#[cfg(feature = "cuda")]
fn cuda_count() -> Result<usize> {
    Ok(candle_core::cuda::cudarc::driver::CudaContext::device_count()?.try_into()?)
}

#[cfg(not(feature = "cuda"))]
fn cuda_count() -> Result<usize> {
    bail!("this build has no CUDA; install it with `--features cuda`")
}

/// candle would panic on an older system.
#[cfg(feature = "metal")]
fn metal_count() -> Result<usize> {
    anyhow::ensure!(objc2::available!(macos = 15), "Metal needs macOS 15 or newer");
    Ok(candle_metal_kernels::metal::Device::all().len())
}

#[cfg(not(feature = "metal"))]
fn metal_count() -> Result<usize> {
    bail!("this build has no Metal; install it with `--features metal`")
}
