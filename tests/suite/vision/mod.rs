//! The layers over spatial axes.

mod configs;
mod norms;
mod order;
mod pytorch;
mod stock;

use candle_core::{DType, Shape, Tensor};
use candle_layers::{Generator, ModelConfig, Sequential};
use serde_json::{Value, json};

use crate::CPU;

/// 1, 2, 3 and so on.
fn counting(shape: impl Into<Shape>) -> Tensor {
    let shape = shape.into();
    Tensor::arange(1f32, shape.elem_count() as f32 + 1.0, CPU).unwrap().reshape(shape).unwrap()
}

fn build(layers: Value) -> anyhow::Result<Sequential> {
    let config: ModelConfig = serde_json::from_value(json!({"layers": layers}))?;
    Ok(config.build(DType::F32, CPU, &mut Generator::new(0))?)
}
