//! What the examples share.

#![allow(dead_code, reason = "each example uses a part")]

pub mod data;
pub mod plot;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use candle_core::Device;

/// Reads `cpu`, `cuda` or `metal`, with an optional `:index`.
pub fn parse_device(name: &str) -> Result<Device> {
    let (kind, index) = name.split_once(':').unwrap_or((name, "0"));
    match kind.to_ascii_lowercase().as_str() {
        "cpu" => Ok(Device::Cpu),
        "cuda" if cfg!(feature = "cuda") => Ok(Device::new_cuda(index.parse()?)?),
        "cuda" => bail!("build with `--features cuda`"),
        "metal" | "mps" => open_metal(index.parse()?),
        _ => bail!("expected cpu, cuda or metal"),
    }
}

/// candle would panic on an older system, or without such a GPU.
#[cfg(feature = "metal")]
fn open_metal(index: usize) -> Result<Device> {
    anyhow::ensure!(
        objc2::available!(macos = 15),
        "candle's Metal back end needs macOS 15 or newer; use `--device cpu`"
    );
    let count = candle_metal_kernels::metal::Device::all().len();
    anyhow::ensure!(index < count, "there is no Metal GPU with index {index}; this machine has {count}");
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
