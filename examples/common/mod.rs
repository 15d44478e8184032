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
        "metal" | "mps" if cfg!(feature = "metal") => Ok(Device::new_metal(index.parse()?)?),
        "cuda" => bail!("build with `--features cuda`"),
        "metal" | "mps" => bail!("build with `--features metal`"),
        _ => bail!("expected cpu, cuda or metal"),
    }
}

/// A file under `models/digits`, wherever the example is run from.
pub fn digits(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("models/digits").join(file)
}
