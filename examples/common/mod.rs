//! What the examples share.

#![allow(dead_code, reason = "each example uses a part")]

pub mod data;
pub mod plot;

use std::fmt::Display;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use candle_layers::optim::{GradScaler, GradScalerOptions};
use candle_layers::parallel::World;
use candle_layers::{Dropout, Generator, Layer, checkpoint};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

/// Reads `cpu`, `cuda` or `metal`, with an optional `:index`.
pub fn parse_device(name: &str) -> Result<Device> {
    device_for_rank(name, 0)
}

/// The same, where `cuda` with no index is the GPU of this rank on its machine.
pub fn device_for_rank(name: &str, local_rank: usize) -> Result<Device> {
    let (kind, index) = match name.split_once(':') {
        Some((kind, index)) => (kind, Some(index.parse()?)),
        None => (name, None),
    };
    match kind.to_ascii_lowercase().as_str() {
        "cpu" => Ok(Device::Cpu),
        "cuda" => open_cuda(index, local_rank),
        "metal" | "mps" => open_metal(index.unwrap_or(0)),
        _ => bail!("expected cpu, cuda or metal"),
    }
}

/// Without NCCL, ranks may share a GPU.
#[cfg(feature = "cuda")]
fn open_cuda(index: Option<usize>, local_rank: usize) -> Result<Device> {
    let visible = candle_core::cuda::cudarc::driver::CudaContext::device_count()?.max(1) as usize;
    Ok(Device::new_cuda(index.unwrap_or(local_rank % visible))?)
}

#[cfg(not(feature = "cuda"))]
fn open_cuda(_: Option<usize>, _: usize) -> Result<Device> {
    bail!("build with `--features cuda`")
}

/// candle would panic on an older system, or without such a GPU.
#[cfg(feature = "metal")]
fn open_metal(index: usize) -> Result<Device> {
    ensure!(objc2::available!(macos = 15), "candle's Metal back end needs macOS 15 or newer; use `--device cpu`");
    let count = candle_metal_kernels::metal::Device::all().len();
    ensure!(index < count, "there is no Metal GPU with index {index}; this machine has {count}");
    Ok(Device::new_metal(index)?)
}

#[cfg(not(feature = "metal"))]
fn open_metal(_: usize) -> Result<Device> {
    bail!("build with `--features metal`")
}

/// A file under `models/digits`, wherever the example is run from.
pub fn digits(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("models/digits").join(file)
}

/// Reads `f32`, `bf16`, `f16` or `f64`, also as PyTorch spells them.
pub fn parse_dtype(name: &str) -> Result<DType> {
    let short = name.to_ascii_lowercase().replace("half", "f16").replace("float", "f").replace("fp", "f");
    let known = [DType::F32, DType::BF16, DType::F16, DType::F64];
    known.into_iter().find(|dtype| dtype.as_str() == short).context("expected f32, bf16, f16 or f64")
}

/// One that scales only in f16, whose gradients would underflow.
pub fn scaler_for(dtype: DType) -> Result<GradScaler> {
    Ok(GradScaler::new(GradScalerOptions::default().enabled(dtype == DType::F16))?)
}

/// Gives each `Dropout` a seed from `generator`, and leaves the weights alone.
pub fn seed_dropouts(model: &mut dyn Layer, generator: &mut Generator) -> candle_core::Result<()> {
    model.apply(&mut |_, layer| layer.downcast_mut::<Dropout>().map_or(Ok(()), |dropout| dropout.reset(generator)))
}

/// A bar that only rank 0 draws.
pub fn progress_bar(world: &World, length: usize, template: &str) -> Result<ProgressBar> {
    let target = if world.rank() == 0 { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() };
    Ok(ProgressBar::with_draw_target(Some(length as u64), target).with_style(ProgressStyle::with_template(template)?))
}

/// Prints a line, on rank 0 only.
pub fn report(world: &World, line: impl Display) {
    if world.rank() == 0 {
        println!("{line}");
    }
}

pub fn read_text(path: &Path) -> Result<String> {
    let bytes = checkpoint::read_bytes(path)?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "{} is not text in UTF-8 or UTF-16; save it as one of those", path.display());
    Ok(text.into_owned())
}

/// Prints the loss of every tenth step.
pub fn report_loss(step: usize, loss: &Tensor) -> Result<()> {
    if step.is_multiple_of(10) {
        println!("step {step}: loss {:.6}", loss.to_scalar::<f32>()?);
    }
    Ok(())
}

pub fn report_accuracy(right: usize, count: usize) {
    println!("held-out accuracy {:.1}%", 100.0 * right as f64 / count as f64);
}
