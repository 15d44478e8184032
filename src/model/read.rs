//! A config's JSON.

use std::path::Path;

use candle_core::Result;

use super::check::{Tally, check_nesting};
use super::config::{LayerConfig, ModelConfig, at_layer};
use crate::activation::Activation;
use crate::checkpoint::{file_error, read_text};
use crate::config::{
    Checked, Fields, Invalid, Json, Setting, same_name, serde_by_setting, split_type, unknown_name, with_type,
};

const MAX_FILE_MIB: u64 = 16;
/// The types that are neither a row of `layer_configs!` nor an activation.
const TYPES: [&str; 5] = ["linear", "dropout", "layer_norm", "rms_norm", "sequential"];

/// The limits are held while reading, because a PReLU takes its memory then.
fn read_model(json: Json, tally: &mut Tally, depth: usize) -> Checked<ModelConfig> {
    check_nesting(depth)?;
    let layers = match Fields::new(json, &["layers"])?.take("layers") {
        Some(Json::List(layers)) => layers,
        Some(other) => return Err(Invalid::new(format!("expected a list, found {}", other.brief())).within("layers")),
        None => return Err(Invalid::new("missing field").within("layers")),
    };
    let layers =
        layers.into_iter().enumerate().map(|(index, layer)| read_layer(layer, tally, depth).map_err(at_layer(index)));
    Ok(ModelConfig { layers: layers.collect::<Checked<_>>()? })
}

fn read_layer(json: Json, tally: &mut Tally, depth: usize) -> Checked<LayerConfig> {
    let (name, fields) = split_type(json)?;
    let layer = match TYPES.into_iter().find(|known| same_name(&name, known)) {
        Some("linear") => LayerConfig::Linear(Setting::read(fields)?),
        Some("dropout") => LayerConfig::Dropout(Setting::read(fields)?),
        Some("layer_norm") => LayerConfig::LayerNorm(Setting::read(fields)?),
        Some("rms_norm") => LayerConfig::RMSNorm(Setting::read(fields)?),
        Some(_) => LayerConfig::Sequential(read_model(fields, tally, depth + 1)?),
        None => read_row_or_activation(&name, fields)?,
    };
    tally.add(&layer).map(|()| layer)
}

fn read_row_or_activation(name: &str, fields: Json) -> Checked<LayerConfig> {
    if let Some(row) = LayerConfig::read_row(name, &fields) {
        return row;
    }
    if let Some(activation) = Activation::named(name, fields) {
        return activation.map(LayerConfig::Activation);
    }
    let known = TYPES.iter().chain(LayerConfig::ROW_TYPES).chain(Activation::TYPES).copied();
    Err(unknown_name("layer", name, known).within("type"))
}

impl ModelConfig {
    /// Reads a JSON file of up to 16 MiB as people save and type it: with a byte-order mark, in UTF-16, with
    /// comments or trailing commas, or with Python's `Infinity`.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let json = json5::from_str(&read_text(path, MAX_FILE_MIB)?).map_err(|cause| file_error(path, cause))?;
        Setting::read(json).map_err(|cause| file_error(path, cause))
    }
}

impl Setting for ModelConfig {
    fn read(json: Json) -> Checked<Self> {
        read_model(json, &mut Tally::default(), 0)
    }

    fn write(&self) -> Json {
        Json::Object(vec![("layers".into(), Json::List(self.layers.iter().map(Setting::write).collect()))])
    }
}

impl Setting for LayerConfig {
    fn read(json: Json) -> Checked<Self> {
        read_layer(json, &mut Tally::default(), 0)
    }

    fn write(&self) -> Json {
        match self {
            Self::Linear(options) => with_type("linear", options.write()),
            Self::Activation(activation) => activation.write(),
            Self::Dropout(options) => with_type("dropout", options.write()),
            Self::LayerNorm(options) => with_type("layer_norm", options.write()),
            Self::RMSNorm(options) => with_type("rms_norm", options.write()),
            Self::Sequential(config) => with_type("sequential", config.write()),
            other => other.row().map_or(Json::Null, |(name, options)| with_type(name, options.fields())),
        }
    }
}

serde_by_setting!(ModelConfig);
serde_by_setting!(LayerConfig);
