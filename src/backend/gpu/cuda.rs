//! Compiles kernels with NVRTC and launches them on candle's stream.

use candle_core::cuda::cudarc::driver::{CudaFunction, DeviceRepr, LaunchConfig, PushKernelArg};
use candle_core::cuda::cudarc::nvrtc::{CompileError, CompileOptions, compile_ptx_with_opts};
use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::{CudaDevice, CudaStorage, Error, Result, Storage, bail};

use super::cache::Cache;
use super::plan::{Arguments, Dialect, Plan, Variant};
use super::source;
use crate::backend::runnable::Runnable;
use crate::tensor::StorageMut;

// SAFETY: plain numbers, laid out as the kernel declares them.
unsafe impl DeviceRepr for Arguments {}

/// By the GPU's ordinal: all of candle's devices for one GPU share its primary context.
static KERNELS: Cache<(usize, Variant), CudaFunction> = Cache::new();

pub fn run(call: &dyn Runnable, device: &CudaDevice, read: &[&Storage], written: &mut [StorageMut]) -> Result<()> {
    let Plan { variant, arguments, groups, threads_per_group } = call.plan(Dialect::Cuda)?;
    let stream = device.cuda_stream();
    let function = compiled(call.name(), &variant, || call.source(&variant), device)?;

    let mut launch = stream.launch_builder(&function);
    // Whole slices, not addresses, so that cudarc orders the launch against other streams.
    macro_rules! push {
        ($slice:expr) => {
            match $slice {
                CudaStorageSlice::F32(slice) => launch.arg(slice),
                CudaStorageSlice::F64(slice) => launch.arg(slice),
                CudaStorageSlice::F16(slice) => launch.arg(slice),
                CudaStorageSlice::BF16(slice) => launch.arg(slice),
                CudaStorageSlice::U8(slice) => launch.arg(slice),
                CudaStorageSlice::I16(slice) => launch.arg(slice),
                CudaStorageSlice::U32(slice) => launch.arg(slice),
                CudaStorageSlice::I32(slice) => launch.arg(slice),
                CudaStorageSlice::I64(slice) => launch.arg(slice),
                _ => bail!("{}: a tensor's dtype is not supported", call.name()),
            }
        };
    }
    for storage in read {
        let Storage::Cuda(CudaStorage { slice, .. }) = storage else {
            bail!("{}: an input is not on CUDA", call.name())
        };
        push!(slice);
    }
    for storage in written {
        let StorageMut::Cuda(CudaStorage { slice, .. }) = storage else {
            bail!("{}: an output is not on CUDA", call.name())
        };
        push!(slice);
    }
    launch.arg(&arguments);
    let grid = LaunchConfig {
        grid_dim: (groups as u32, 1, 1),
        block_dim: (threads_per_group as u32, 1, 1),
        shared_mem_bytes: 0,
    };
    // SAFETY: the source and the arguments come from one plan, which keeps every access inside the tensors.
    unsafe { launch.launch(grid) }.w()?;
    Ok(())
}

/// The kernel, from the cache or else from the source that `print` gives.
pub fn compiled(
    name: &str,
    variant: &Variant,
    print: impl FnOnce() -> Result<String>,
    device: &CudaDevice,
) -> Result<CudaFunction> {
    let key = (device.cuda_stream().context().ordinal(), variant.clone());
    KERNELS.get_or_build(key, || compile(name, &print()?, device))
}

fn compile(name: &str, text: &str, device: &CudaDevice) -> Result<CudaFunction> {
    // The formulas say where to fuse. Further fusing would round differently from the CPU.
    let options = CompileOptions { fmad: Some(false), ..Default::default() };
    let ptx = compile_ptx_with_opts(text, options).map_err(|error| {
        let cause = match error {
            CompileError::CompileError { log, .. } => log.to_string_lossy().into_owned(),
            other => other.to_string(),
        };
        Error::msg(format!("{name}: NVRTC could not compile the kernel:\n{cause}"))
    })?;
    device.cuda_stream().context().load_module(ptx).w()?.load_function(source::ENTRY).w()
}
