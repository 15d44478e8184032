//! Compiles kernels with Metal's run-time compiler and encodes them on candle's command buffer.

use candle_core::{Error, MetalDevice, Result, Storage, bail};
use candle_metal_kernels::metal::{ComputeCommandEncoder, ComputePipeline};
use objc2::rc::{Retained, autoreleasepool};
use objc2_metal::{MTLCompileOptions, MTLMathFloatingPointFunctions, MTLMathMode, MTLSize};

use super::cache::Cache;
use super::plan::{Dialect, MAX_THREADS, Plan, Variant};
use super::source;
use crate::backend::runnable::Runnable;
use crate::tensor::StorageMut;

static PIPELINES: Cache<(u64, Variant), ComputePipeline> = Cache::new();

pub fn run(call: &dyn Runnable, device: &MetalDevice, read: &[&Storage], written: &mut [StorageMut]) -> Result<()> {
    let Plan { variant, arguments, groups, threads_per_group } = call.plan(Dialect::Metal)?;
    // Without a pool, what Metal autoreleases piles up over a long loop of small ops.
    autoreleasepool(|_| {
        let pipeline = compiled(call.name(), &variant, || call.source(&variant), device)?;

        // The guard holds candle's command lock: nothing below may compile, allocate or run a tensor op.
        let guard = device.command_encoder()?;
        let encoder: &ComputeCommandEncoder = guard.as_ref();
        encoder.set_compute_pipeline_state(&pipeline);
        for (index, storage) in read.iter().enumerate() {
            let Storage::Metal(storage) = storage else { bail!("{}: an input is not on Metal", call.name()) };
            encoder.set_input_buffer(index, Some(storage.buffer()), 0);
        }
        // candle places barriers from how buffers are bound, so one that is updated in place is an output too.
        for (index, storage) in written.iter().enumerate() {
            let StorageMut::Metal(storage) = storage else { bail!("{}: an output is not on Metal", call.name()) };
            encoder.set_output_buffer(read.len() + index, Some(storage.buffer()), 0);
        }
        encoder.set_bytes(read.len() + written.len(), &arguments);
        let line = |width| MTLSize { width, height: 1, depth: 1 };
        encoder.dispatch_thread_groups(line(groups), line(threads_per_group));
        Ok(())
    })
}

/// The kernel, from the cache or else from the source that `print` gives.
pub fn compiled(
    name: &str,
    variant: &Variant,
    print: impl FnOnce() -> Result<String>,
    device: &MetalDevice,
) -> Result<ComputePipeline> {
    let key = (device.metal_device().registry_id(), variant.clone());
    PIPELINES.get_or_build(key, || autoreleasepool(|_| compile(name, &print()?, device)))
}

fn compile(name: &str, text: &str, device: &MetalDevice) -> Result<ComputePipeline> {
    let device = device.metal_device();
    let pipeline = device
        .new_library_with_source(text, Some(&safe_math()))
        .and_then(|library| library.get_function(source::ENTRY, None))
        .and_then(|function| device.new_compute_pipeline_state_with_function(&function))
        .map_err(|cause| Error::msg(format!("{name}: Metal could not compile the kernel:\n{cause}")))?;
    let limit = pipeline.max_total_threads_per_threadgroup();
    if limit < MAX_THREADS {
        bail!("{name}: this GPU runs the kernel in groups of {limit} threads, and it needs {MAX_THREADS}")
    }
    Ok(pipeline)
}

/// The default, fast math, assumes that there is no NaN and reorders the sums that the formulas depend on.
fn safe_math() -> Retained<MTLCompileOptions> {
    let options = MTLCompileOptions::new();
    options.setMathMode(MTLMathMode::Safe);
    options.setMathFloatingPointFunctions(MTLMathFloatingPointFunctions::Precise);
    options
}
