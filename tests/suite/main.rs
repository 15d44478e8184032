//! The integration tests, in one binary so that they link once. Expected values are PyTorch's or exact.

#[path = "../common/mod.rs"]
mod common;

mod accuracy;
mod candle;
mod cases;
mod checkpoints;
mod configs;
mod custom;
mod edges;
mod files;
mod formats;
mod functions;
mod handover;
mod hub;
mod init;
mod layers;
mod layouts;
mod lora;
mod modes;
mod modules;
mod networks;
mod nn;
mod parallel;
mod pytorch;
mod quant;
mod randomness;
mod recipe;
mod rules;
mod ties;
mod training;
mod transformers;
mod tree;
mod vision;

use candle_core::{DType, Device};
use candle_layers::{Activation, Generator, ModelConfig, Sequential};

const CPU: &Device = &Device::Cpu;

fn activation(json: &str) -> Activation {
    serde_json::from_str(json).unwrap()
}

/// A model with every kind of layer that a config can describe. It maps 6 features to 3.
fn network(seed: u64, dtype: DType, device: &Device) -> Sequential {
    ModelConfig::from_file("tests/data/network.json").unwrap().build(dtype, device, &mut Generator::new(seed)).unwrap()
}

/// Each parameter's name and values.
type Snapshot = Vec<(String, Vec<f64>)>;

fn snapshot(layer: &dyn candle_layers::Layer) -> Snapshot {
    layer.named_parameters().into_iter().map(|(name, tensor)| (name, common::values(&tensor))).collect()
}
