//! A config's JSON.

use std::path::Path;

use candle_core::Result;

use super::check::{Totals, check_nesting};
use super::config::{LayerConfig, ModelConfig, at_layer};
use crate::activation::Activation;
use crate::checkpoint::{file_error, read_text};
use crate::config::{
    Checked, Fields, Invalid, Json, Setting, same_name, serde_by_setting, split_type, unknown_name, with_type,
};

const MAX_FILE_MIB: u64 = 16;

/// The limits are enforced while reading, because a PReLU takes its memory then.
fn read_model(json: Json, totals: &mut Totals, depth: usize) -> Checked<ModelConfig> {
    check_nesting(depth)?;
    let layers = match Fields::new(json, &["layers"])?.take("layers") {
        Some(Json::List(layers)) => layers,
        Some(other) => return Err(Invalid::new(format!("expected a list, found {}", other.brief())).within("layers")),
        None => return Err(Invalid::new("missing field").within("layers")),
    };
    let layers =
        layers.into_iter().enumerate().map(|(index, layer)| read_layer(layer, totals, depth).map_err(at_layer(index)));
    Ok(ModelConfig { layers: layers.collect::<Checked<_>>()? })
}

fn read_layer(json: Json, totals: &mut Totals, depth: usize) -> Checked<LayerConfig> {
    let (name, fields) = split_type(json)?;
    let layer = if same_name(&name, "sequential") {
        // Its layers count toward the same limits.
        LayerConfig::Sequential(read_model(fields, totals, depth + 1)?)
    } else {
        let unknown = || unknown_name("layer", &name, &[LayerConfig::TYPES, Activation::TYPES].concat()).within("type");
        LayerConfig::from_fields(&name, fields).ok_or_else(unknown)??
    };
    totals.add(&layer).map(|()| layer)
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
        read_model(json, &mut Totals::default(), 0)
    }

    fn write(&self) -> Json {
        Json::Object(vec![("layers".into(), Json::List(self.layers.iter().map(Setting::write).collect()))])
    }
}

impl Setting for LayerConfig {
    fn read(json: Json) -> Checked<Self> {
        read_layer(json, &mut Totals::default(), 0)
    }

    fn write(&self) -> Json {
        match self {
            // It writes its type itself.
            Self::Activation(activation) => activation.write(),
            other => with_type(other.type_name(), other.options().write()),
        }
    }
}

serde_by_setting!(ModelConfig);
serde_by_setting!(LayerConfig);
