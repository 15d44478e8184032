//! The limits of a whole config, which are checked before any memory is spent on it.

use super::config::{LayerConfig, ModelConfig, at_layer};
use crate::activation::Activation;
use crate::config::{Checked, Invalid};

const MAX_LAYERS: usize = 10_000;
const MAX_STACKED_LAYERS: usize = 1 << 16;
const MAX_PARAMETERS: usize = 1 << 31;
/// Unlike the other parameters, these take their memory when a config is read.
const MAX_SLOPES: usize = 1 << 24;
const MAX_NESTING: usize = 32;

/// A running count, checked against the limits.
#[derive(Default)]
pub struct Totals {
    layers: usize,
    stacked_layers: usize,
    parameters: usize,
    slopes: usize,
}

pub fn check_nesting(depth: usize) -> Checked {
    if depth > MAX_NESTING {
        return Err(Invalid::new(format!("nested deeper than the limit of {MAX_NESTING} levels")));
    }
    Ok(())
}

impl Totals {
    /// Counts a layer, but not the layers inside it.
    pub fn add(&mut self, layer: &LayerConfig) -> Checked {
        let parameters = layer.options().stored_elements();
        if let LayerConfig::Activation(Activation::PReLU(_)) = layer {
            self.slopes += parameters;
        }
        self.layers += 1;
        self.stacked_layers = self.stacked_layers.saturating_add(layer.options().stacked_layers());
        self.parameters = self.parameters.saturating_add(parameters);
        let counts = [
            (self.layers, MAX_LAYERS, "layers"),
            (self.stacked_layers, MAX_STACKED_LAYERS, "stacked layers"),
            (self.parameters, MAX_PARAMETERS, "parameters"),
            (self.slopes, MAX_SLOPES, "PReLU slopes"),
        ];
        for (count, limit, things) in counts {
            if count > limit {
                return Err(Invalid::new(format!("the model has more than the limit of {limit} {things}")));
            }
        }
        Ok(())
    }

    fn add_all(&mut self, config: &ModelConfig, depth: usize) -> Checked {
        check_nesting(depth)?;
        for (index, layer) in config.layers.iter().enumerate() {
            if let LayerConfig::Sequential(nested) = layer {
                self.add_all(nested, depth + 1).map_err(at_layer(index))?;
            }
            self.add(layer).map_err(at_layer(index))?;
        }
        Ok(())
    }
}

/// The number of parameters and running statistics, if the config is within the limits.
pub fn parameter_count(config: &ModelConfig) -> Checked<usize> {
    let mut totals = Totals::default();
    totals.add_all(config, 0).map(|()| totals.parameters)
}
