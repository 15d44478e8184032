//! Losses, optimisers, schedules, half precision, recurrent layers and runs.

mod averages;
mod eight_bits;
mod half_precision;
pub mod lbfgs;
mod lora_runs;
mod losses;
mod optimisers;
mod pytorch;
mod recurrent;
pub mod runs;
mod schedules;
mod stale;

use anyhow::Result;
use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor};
use candle_layers::{Container, Layer};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::CPU;
use crate::common::vector;

#[track_caller]
fn parse<T: DeserializeOwned>(json: Value) -> T {
    serde_json::from_value(json).unwrap()
}

/// A model that is one parameter, `w`.
fn lone_weight(values: &[f64], dtype: DType) -> Result<(Container, Tensor)> {
    let mut model = Container::new();
    let weight = model.register_parameter("w", &vector(values, CPU, dtype))?;
    Ok((model, weight))
}

/// A gradient of `value` for every trainable element.
fn gradients_of(model: &dyn Layer, value: f64) -> Result<GradStore> {
    let mut gradients = GradStore::default();
    for variable in model.trainable_variables() {
        gradients.insert(&variable, Tensor::full(value, variable.shape(), CPU)?.to_dtype(variable.dtype())?);
    }
    Ok(gradients)
}
