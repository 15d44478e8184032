//! Small models and builders, and the checks that all layers and all enums of options share.

use std::collections::HashMap;
use std::fmt::{Debug, Display};

use candle_core::{DType, Result, Tensor};
use candle_layers::{Generator, Layer, LayerConfig, Linear, ModelConfig};
use candle_nn::VarBuilder;
use serde_json::Value;

use crate::check::{CPU, matrix, reads_as, variable, vector};

/// A layer with the weight (1, 2) and the bias 5.
pub fn line() -> Linear {
    Linear::new(variable(matrix([[1.0, 2.0]])), Some(variable(vector(&[5.0]))))
}

/// A loss whose gradient is `x` for the weight and 1 for the bias.
pub fn output(layer: &Linear, x: [f64; 2]) -> Result<Tensor> {
    matrix([x]).apply(layer)?.sum_all()
}

pub fn holding<const N: usize>(tensors: [(&str, Tensor); N]) -> VarBuilder<'static> {
    VarBuilder::from_tensors(HashMap::from(tensors.map(|(name, tensor)| (name.to_owned(), tensor))), DType::F64, CPU)
}

/// Checks the traits that all of the crate's layers have.
#[track_caller]
pub fn is_layer(layer: &(impl Layer + Clone + Debug + Display), name: &str) {
    assert_eq!(layer.name(), name);
}

pub fn typed(name: &str, mut options: Value) -> Value {
    options["type"] = name.into();
    options
}

/// Checks that `json` reads as `layer`, and that a model of it describes itself.
pub fn in_config(json: Value, layer: LayerConfig) -> Result<()> {
    reads_as!(json, layer.clone());
    let config = ModelConfig::new([layer]);
    let model = config.build(DType::F64, CPU, &mut Generator::new(0))?;
    assert_eq!(ModelConfig::describing(&model), Some(config));
    Ok(())
}

/// Checks what all layers of a config have, and gives the layer that the options build.
macro_rules! layer {
    ($name:ident, $options:expr) => {{
        let (options, mut generator) = ($options, candle_layers::Generator::new(0));
        let layer: candle_layers::$name = options.build(candle_core::DType::F64, $crate::check::CPU, &mut generator)?;
        assert_eq!(layer.options(), &options);
        $crate::making::is_layer(&layer, stringify!($name));
        let json = $crate::making::typed(stringify!($name), serde_json::json!(options));
        $crate::making::in_config(json, candle_layers::LayerConfig::$name(options))?;
        layer
    }};
}
pub(crate) use layer;

/// Checks that some options convert to a variant, which has this `type` in JSON, and gives the variant.
macro_rules! variant {
    ($type:ident, $name:ident, $tag:expr, $options:expr) => {{
        let json = $crate::making::typed($tag, serde_json::json!($options));
        $crate::check::reads_as!(json, $type::from($options));
        assert_eq!($type::from($options), $type::$name($options));
        $type::$name($options)
    }};
}
pub(crate) use variant;
