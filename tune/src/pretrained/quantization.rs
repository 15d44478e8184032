//! What `config.json` says of quantised weights.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use candle_layers::quant::{Format, QuantizeOptions};
use serde_json::{Map, Value, json};

use crate::model::Fields;

/// mlx-lm's key, and that of `transformers`, which mlx-lm writes too.
const KEYS: [&str; 2] = ["quantization", "quantization_config"];
const MLX_SETTINGS: [&str; 3] = ["bits", "group_size", "mode"];

/// How a model's weights are stored.
pub enum Quantization {
    None,
    Mlx {
        usual: QuantizeOptions,
        /// The layers that have other settings, by path.
        others: BTreeMap<String, QuantizeOptions>,
    },
    NF4,
}

impl Quantization {
    /// Refuses any other format, which spares the download of its weights.
    pub fn read(config: &Map<String, Value>) -> Result<Self> {
        let config = Fields(config.clone());
        let Some(key) = KEYS.into_iter().find(|key| config.get(key).is_some()) else { return Ok(Self::None) };
        let fields = config.object(key)?;
        let is_from_bitsandbytes = fields.get("load_in_4bit").or(fields.get("load_in_8bit")).is_some();
        let method = fields.optional::<String>("quant_method").context(key)?;
        match method.as_deref().or(is_from_bitsandbytes.then_some("bitsandbytes")) {
            None => Self::read_mlx(&fields),
            Some("bitsandbytes") => Self::read_bitsandbytes(&fields),
            Some(other) => bail!(
                "{key}: the quant_method {other:.40} is not supported; MLX's affine format and bitsandbytes' NF4 are"
            ),
        }
        .context(key)
    }

    fn read_mlx(fields: &Fields) -> Result<Self> {
        let mut others = BTreeMap::new();
        for (path, _) in
            fields.0.iter().filter(|(key, value)| value.is_object() && !MLX_SETTINGS.contains(&key.as_str()))
        {
            others.insert(path.clone(), mlx_settings(&fields.object(path)?).with_context(|| format!("{path:.200}"))?);
        }
        Ok(Self::Mlx { usual: mlx_settings(fields)?, others })
    }

    fn read_bitsandbytes(fields: &Fields) -> Result<Self> {
        ensure!(!fields.flag("load_in_8bit")?, "bitsandbytes' 8-bit format, LLM.int8, is not supported, only its NF4");
        let kind = fields.optional::<String>("bnb_4bit_quant_type")?.unwrap_or("fp4".into());
        ensure!(kind == "nf4", "the bnb_4bit_quant_type {kind:.40} is not supported, only nf4");
        fields.refuse_unless("bnb_4bit_quant_storage", "uint8")?;
        Ok(Self::NF4)
    }

    /// Refuses weights whose `formats`, by the paths of their layers, are not those that the config gives.
    pub fn check(&self, formats: &BTreeMap<String, Format>) -> Result<()> {
        ensure!(
            matches!(self, Self::None) || !formats.is_empty(),
            "it says that the weights are quantised, but none is"
        );
        for (path, format) in formats {
            let expected = match self {
                Self::None => "floats".into(),
                Self::NF4 if matches!(format, Format::NF4 { .. }) => continue,
                Self::NF4 => "NF4".into(),
                Self::Mlx { usual, others } => match affine(others.get(path).unwrap_or(usual)) {
                    expected if expected == *format => continue,
                    expected => expected.to_string(),
                },
            };
            bail!("it gives {path} {expected}, but its weight has {format}")
        }
        Ok(())
    }

    /// Makes `config` describe a model of these `formats`, as mlx-lm would.
    pub fn write(config: &mut Map<String, Value>, formats: &BTreeMap<String, Format>) -> Result<()> {
        config.retain(|key, _| !KEYS.contains(&key.as_str()));
        let count = |format: &&Format| formats.values().filter(|other| other == format).count();
        let Some(usual) = formats.values().max_by_key(count) else { return Ok(()) };
        let settings = |format: &Format| match format {
            Format::Affine { bits, group_size } => {
                Ok(json!({"group_size": group_size, "bits": bits, "mode": "affine"}))
            }
            other => bail!("a model in {other} can't be saved"),
        };
        let mut all = settings(usual)?;
        for (path, format) in formats.iter().filter(|(_, format)| *format != usual) {
            all[path] = settings(format)?;
        }
        config.extend(KEYS.map(|key| (key.into(), all.clone())));
        Ok(())
    }
}

fn mlx_settings(fields: &Fields) -> Result<QuantizeOptions> {
    let mode = fields.optional::<String>("mode")?.unwrap_or("affine".into());
    ensure!(mode == "affine", "MLX's mode {mode:.40} is not supported, only affine");
    let given = ["bits", "group_size"].into_iter().filter_map(|name| Some((name.into(), fields.get(name)?.clone())));
    Ok(serde_json::from_value(Value::Object(given.collect()))?)
}

fn affine(options: &QuantizeOptions) -> Format {
    Format::Affine { bits: options.bits, group_size: options.group_size }
}
