//! The limits of a whole config, which are checked before any memory is spent on it.

use super::config::{LayerConfig, ModelConfig, at_layer};
use crate::activation::Activation;
use crate::config::{Checked, Invalid};
use crate::tensor::saturating_product;

const MAX_LAYERS: usize = 10_000;
const MAX_PARAMETERS: usize = 1 << 31;
/// Unlike the other parameters, these take their memory when a config is read.
const MAX_SLOPES: usize = 1 << 24;
const MAX_NESTING: usize = 32;

/// A running count, held against the limits.
#[derive(Default)]
pub struct Tally {
    layers: usize,
    parameters: usize,
    slopes: usize,
}

impl Tally {
    pub fn enter(depth: usize) -> Checked {
        if depth > MAX_NESTING {
            return Err(Invalid::new(format!("nested deeper than the limit of {MAX_NESTING} levels")));
        }
        Ok(())
    }

    /// Counts a layer, but not the layers inside it.
    pub fn add(&mut self, layer: &LayerConfig) -> Checked {
        let size = |dims: &[usize]| saturating_product(dims.iter().copied());
        let parameters = match layer {
            LayerConfig::Linear(linear) => {
                size(&[linear.in_features.saturating_add(linear.bias.into()), linear.out_features])
            }
            LayerConfig::LayerNorm(norm) if norm.elementwise_affine => {
                size(&[size(&norm.normalized_shape), 1 + usize::from(norm.bias)])
            }
            LayerConfig::RMSNorm(norm) if norm.elementwise_affine => size(&norm.normalized_shape),
            LayerConfig::Activation(Activation::PReLU(prelu)) => {
                self.slopes += prelu.options().num_parameters;
                prelu.options().num_parameters
            }
            other => other.row().map_or(0, |(_, options)| options.stored_elements()),
        };
        self.layers += 1;
        self.parameters = self.parameters.saturating_add(parameters);
        let counts = [
            (self.layers, MAX_LAYERS, "layers"),
            (self.parameters, MAX_PARAMETERS, "parameters"),
            (self.slopes, MAX_SLOPES, "PReLU slopes"),
        ];
        match counts.into_iter().find(|(count, limit, _)| count > limit) {
            Some((_, limit, things)) => {
                Err(Invalid::new(format!("the model has more than the limit of {limit} {things}")))
            }
            None => Ok(()),
        }
    }

    fn add_all(&mut self, config: &ModelConfig, depth: usize) -> Checked {
        Self::enter(depth)?;
        config.layers.iter().enumerate().try_for_each(|(index, layer)| {
            let nested =
                if let LayerConfig::Sequential(nested) = layer { self.add_all(nested, depth + 1) } else { Ok(()) };
            nested.and_then(|()| self.add(layer)).map_err(at_layer(index))
        })
    }
}

/// The number of parameters, if the config is within the limits.
pub fn parameter_count(config: &ModelConfig) -> Checked<usize> {
    let mut tally = Tally::default();
    tally.add_all(config, 0).map(|()| tally.parameters)
}
