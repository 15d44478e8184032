//! Four encoder layers and a linear one, with a class for each token. `transformers_peer.py` has PyTorch's.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_layers::loss::cross_entropy;
use candle_layers::{Generator, ModelConfig, Sequential, functional};
use serde_json::json;

use super::random;

pub const WIDTH: usize = 256;
const CLASSES: usize = 10;

pub fn model(dropout: f64) -> Result<Sequential> {
    of_depth(4, dropout)
}

pub fn of_depth(depth: usize, dropout: f64) -> Result<Sequential> {
    let layer = json!({
        "type": "TransformerEncoderLayer", "d_model": WIDTH, "nhead": 4, "dim_feedforward": 1024, "dropout": dropout,
        "activation": "gelu", "batch_first": true, "norm_first": true,
    });
    let head = json!({"type": "Linear", "in_features": WIDTH, "out_features": CLASSES});
    let layers = [vec![layer; depth], vec![head]].concat();
    let config: ModelConfig = serde_json::from_value(json!({"layers": layers}))?;
    Ok(config.build(DType::F32, &Device::Cpu, &mut Generator::new(0))?)
}

pub struct Batch {
    x: Tensor,
    targets: Tensor,
}

impl Batch {
    pub fn new(samples: usize, length: usize, seed: u64) -> Result<Self> {
        let classes = (0..samples * length).map(|token| (token % CLASSES) as u32);
        let x = random((samples, length, WIDTH), DType::F32, seed)?;
        Ok(Self { x, targets: Tensor::from_iter(classes, &Device::Cpu)? })
    }

    pub fn loss(&self, model: &Sequential) -> candle_core::Result<Tensor> {
        cross_entropy(&functional::reshape(&model.forward(&self.x)?, ((), CLASSES))?, &self.targets)
    }
}
