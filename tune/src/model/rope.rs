//! The frequencies of rotary position embeddings, and the ways to stretch them over a longer context.

use std::f64::consts::TAU;
use std::ops::Range;

use anyhow::{Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use candle_layers::RotaryEmbeddingFuncOptions;
use candle_layers::functional::rotary_embedding;

use super::fields::Fields;

const ORIGINAL_LENGTH: &str = "original_max_position_embeddings";
const KNOWN_FIELDS: [&str; 15] = [
    "rope_type",
    "type",
    "rope_theta",
    "partial_rotary_factor",
    "factor",
    ORIGINAL_LENGTH,
    "low_freq_factor",
    "high_freq_factor",
    "attention_factor",
    "mscale",
    "mscale_all_dim",
    "beta_fast",
    "beta_slow",
    "truncate",
    "finetuned",
];

#[derive(Clone)]
pub struct Rope {
    /// For each pair of a head, in radians a position.
    frequencies: Vec<f64>,
    /// The factor on the turned pairs.
    magnitude: f64,
}

impl Rope {
    /// From its `own` parameters. What they lack comes from the `config`, whose field `base` is their `rope_theta`.
    pub fn read(mut own: Fields, config: &Fields, base: &str, head_dim: usize) -> Result<Self> {
        own.refuse_unless("partial_rotary_factor", 1)?;
        let base = own.optional_positive("rope_theta")?.map_or_else(|| config.positive(base), Ok)?;
        let lengths = [config.get(ORIGINAL_LENGTH), own.get(ORIGINAL_LENGTH), config.get("max_position_embeddings")];
        let original_length = lengths.into_iter().flatten().next().cloned();
        own.0.insert(ORIGINAL_LENGTH.into(), original_length.into());

        let frequency = |pair: usize| base.powf(-2.0 * pair as f64 / head_dim as f64);
        let plain = Self { frequencies: (0..head_dim / 2).map(frequency).collect(), magnitude: 1.0 };
        let kind: Option<String> = own.optional("rope_type")?.or(own.optional("type")?);
        let rope = match kind.as_deref() {
            None | Some("default") => plain,
            Some("linear") => plain.slowed(own.positive("factor")?, |_, _| 1.0),
            Some("llama3") => plain.llama3(&own)?,
            Some("yarn") => plain.yarn(&own, config, base)?,
            Some(other) => bail!("the rope_type {other:?} is not supported; linear, llama3 and yarn are"),
        };
        if let Some(name) = own.0.keys().find(|name| !KNOWN_FIELDS.contains(&name.as_str())) {
            bail!("{name:?} is not supported")
        }
        Ok(rope)
    }

    /// Moves each frequency towards itself over `factor`, by the `share` that its index and its value give.
    fn slowed(mut self, factor: f64, share: impl Fn(f64, f64) -> f64) -> Self {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let share = share(pair as f64, *frequency).clamp(0.0, 1.0);
            *frequency *= 1.0 - share + share / factor;
        }
        self
    }

    /// The fewer turns a pair makes over the original context, the more it is slowed.
    fn llama3(self, own: &Fields) -> Result<Self> {
        let length = own.positive(ORIGINAL_LENGTH)?;
        let few_turns = own.positive("low_freq_factor")?;
        let many_turns = own.positive("high_freq_factor")?;
        ensure!(few_turns < many_turns, "low_freq_factor must be less than high_freq_factor");
        let share = |_, frequency: f64| (many_turns - length * frequency / TAU) / (many_turns - few_turns);
        Ok(self.slowed(own.positive("factor")?, share))
    }

    /// Likewise, but on a ramp over the pairs' indices, and with sharper attention.
    fn yarn(self, own: &Fields, config: &Fields, base: f64) -> Result<Self> {
        let length = own.positive(ORIGINAL_LENGTH)?;
        let factor = match own.optional_positive("factor")? {
            Some(factor) => factor,
            None => config.positive("max_position_embeddings")? / length,
        };
        let pairs = self.frequencies.len() as f64;
        let pair_that_makes = |turns: f64| pairs * (length / (turns * TAU)).ln() / base.ln();
        let mut first = pair_that_makes(own.optional_positive("beta_fast")?.unwrap_or(32.0));
        let mut last = pair_that_makes(own.optional_positive("beta_slow")?.unwrap_or(1.0));
        if own.optional("truncate")?.unwrap_or(true) {
            first = first.floor();
            last = last.ceil();
        }
        let first = first.max(0.0);
        let last = last.min(2.0 * pairs - 1.0);
        let width = if first == last { 1e-3 } else { last - first };

        let sharpening = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let weights = [own.optional("mscale")?, own.optional("mscale_all_dim")?];
        let magnitude = match (own.optional_positive("attention_factor")?, weights) {
            (Some(given), _) => given,
            (None, [Some(over), Some(under)]) if over * under != 0.0 => sharpening(over) / sharpening(under),
            _ => sharpening(1.0),
        };
        Ok(Self { magnitude, ..self.slowed(factor, |pair, _| (pair - first) / width) })
    }

    /// The rotation of these positions, for activations in `dtype`.
    pub fn at(&self, positions: Range<usize>, dtype: DType, device: &Device) -> candle_core::Result<Rotation> {
        let table = |function: fn(f64) -> f64| {
            let row = |position: usize| self.frequencies.iter().map(move |frequency| position as f64 * frequency);
            let values = positions.clone().flat_map(row).map(|angle| self.magnitude * function(angle));
            let table = Tensor::from_vec(values.collect(), (positions.len(), self.frequencies.len()), &Device::Cpu)?;
            table.to_dtype(if dtype == DType::F64 { dtype } else { DType::F32 })?.to_device(device)
        };
        Ok(Rotation { cos: table(f64::cos)?, sin: table(f64::sin)? })
    }
}

/// Tables with a row for each position, and a column for each pair.
#[derive(Clone)]
pub struct Rotation {
    cos: Tensor,
    sin: Tensor,
}

impl Rotation {
    pub fn apply(&self, heads: &Tensor) -> candle_core::Result<Tensor> {
        rotary_embedding(heads, &self.cos, &self.sin, RotaryEmbeddingFuncOptions::default())
    }
}
