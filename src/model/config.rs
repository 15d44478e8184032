//! A [`Sequential`](crate::Sequential) described as data.

use crate::activation::{Activation, DropoutOptions};
use crate::config::Invalid;
use crate::layer::{LayerNormOptions, LinearOptions, RMSNormOptions};

/// The layers of a [`Sequential`](crate::Sequential). In JSON: `{"layers": [{"type": "linear", "in_features": 4, ...}, "silu"]}`.
///
/// It may hold 10,000 layers, 2³¹ parameters (2²⁴ of them in PReLUs) and 32 levels of nesting.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ModelConfig {
    /// The layers, in order.
    pub layers: Vec<LayerConfig>,
}

/// One layer of a [`ModelConfig`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum LayerConfig {
    /// `"linear"`
    Linear(LinearOptions),
    /// Any activation's type.
    Activation(Activation),
    /// `"dropout"`
    Dropout(DropoutOptions),
    /// `"layer_norm"`
    LayerNorm(LayerNormOptions),
    /// `"rms_norm"`
    RMSNorm(RMSNormOptions),
    /// `"sequential"`
    Sequential(ModelConfig),
}

impl ModelConfig {
    /// A config with these layers.
    pub fn new(layers: impl IntoIterator<Item = LayerConfig>) -> Self {
        Self { layers: layers.into_iter().collect() }
    }
}

pub fn at_layer(index: usize) -> impl Fn(Invalid) -> Invalid {
    move |error| error.within(format_args!("layers[{index}]"))
}
