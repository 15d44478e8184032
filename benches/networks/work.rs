//! A row of `networks.json`: which network, how large, and the batch that it trains on.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use candle_core::{DType, Device, Tensor};
use candle_layers::{Generator, functional as f};
use serde::{Deserialize, Serialize};

use crate::common::turns::{Step, training_step};
use crate::models::{Batch, ConvNeXt, Dino, Experts, GraphAttention, Network, Parts, Policy, Size, UNet};

#[derive(Serialize, Deserialize)]
pub struct Work {
    network: String,
    size: Size,
    inputs: BTreeMap<String, Input>,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Input {
    Indices { shape: Vec<usize>, below: u32 },
    Normal { shape: Vec<usize>, mean: f64, std: f64 },
    StandardNormal { shape: Vec<usize> },
}

impl Input {
    fn sample(self, generator: &mut Generator) -> candle_core::Result<Tensor> {
        let cpu = &Device::Cpu;
        match self {
            Self::Indices { shape, below } => {
                f::rand(shape, DType::F64, cpu, generator)?.affine(below.into(), 0.0)?.to_dtype(DType::U32)
            }
            Self::Normal { shape, mean, std } => f::randn(shape, DType::F32, cpu, generator)?.affine(std, mean),
            Self::StandardNormal { shape } => f::randn(shape, DType::F32, cpu, generator),
        }
    }
}

impl Work {
    pub fn has_images(&self) -> bool {
        self.inputs.contains_key("images")
    }

    pub fn step(self) -> Result<Step> {
        match self.network.as_str() {
            "ConvNeXt" => self.step_of::<ConvNeXt>(),
            "Experts" => self.step_of::<Experts>(),
            "GraphAttention" => self.step_of::<GraphAttention>(),
            "UNet" => self.step_of::<UNet>(),
            "Policy" => self.step_of::<Policy>(),
            "Dino" => self.step_of::<Dino>(),
            other => bail!("there is no network called {other}"),
        }
    }

    fn step_of<N: Network>(self) -> Result<Step> {
        let generator = &mut Generator::new(1);
        let inputs = self.inputs.into_iter().map(|(name, input)| Ok((name, input.sample(generator)?)));
        let batch: Batch = inputs.collect::<Result<_>>()?;
        Ok(training_step(N::new(self.size, &mut Parts::seeded(0))?, move |network| network.loss(&batch)))
    }
}
