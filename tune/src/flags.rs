//! Flags that several commands share, and parsers for the values of flags.

use anyhow::{Context, Result, ensure};
use candle_core::DType;
use candle_layers::quant::QuantizeOptions;
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};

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

/// How a model of floats is quantised.
#[derive(clap::Args)]
pub struct QuantizeFlags {
    /// Quantise the model's weights to 4 or 8 bits, in MLX's format
    #[arg(long, value_parser = one_of(&["4", "8"]), value_name = "BITS", help_heading = "Model")]
    quantize: Option<usize>,
    /// How many neighbouring weights then share a scale [default: 64, or as the model has them]
    #[arg(long, requires = "quantize", value_parser = one_of(&["32", "64", "128"]), value_name = "SIZE", help_heading = "Model")]
    group_size: Option<usize>,
}

impl QuantizeFlags {
    /// `usual` gives what the flags leave open.
    pub fn options(&self, usual: QuantizeOptions) -> Option<QuantizeOptions> {
        self.quantize.map(|bits| usual.bits(bits).group_size(self.group_size.unwrap_or(usual.group_size)))
    }
}

fn one_of(numbers: &'static [&'static str]) -> impl TypedValueParser<Value = usize> {
    PossibleValuesParser::new(numbers).try_map(|number| number.parse::<usize>())
}
