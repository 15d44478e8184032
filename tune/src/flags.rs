//! Parsers for the values of flags.

use anyhow::{Context, Result, ensure};
use candle_core::DType;
use clap::builder::RangedU64ValueParser;

/// The default of `--length`.
pub const DEFAULT_LENGTH: usize = 2048;

/// A whole number from 1 to `most`.
pub fn count(most: u64) -> RangedU64ValueParser<usize> {
    (1..=most).into()
}

/// A number from `least` to `most`, and so not NaN.
pub fn between(least: f64, most: f64) -> impl Fn(&str) -> Result<f64> + Clone {
    move |text| {
        let number = text.parse()?;
        ensure!((least..=most).contains(&number), "it must be from {least} to {most}");
        Ok(number)
    }
}

pub fn non_negative() -> impl Fn(&str) -> Result<f64> + Clone {
    between(0.0, 1e9)
}

/// Reads `f32`, `bf16`, `f16` or `f64`, also as PyTorch spells them.
pub fn dtype(name: &str) -> Result<DType> {
    let short = name.to_ascii_lowercase().replace("half", "f16").replace("float", "f").replace("fp", "f");
    let known = [DType::F32, DType::BF16, DType::F16, DType::F64];
    known.into_iter().find(|dtype| dtype.as_str() == short).context("expected f32, bf16, f16 or f64")
}
