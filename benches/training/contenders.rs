//! Each contender's model and step, written as its users would. `training_peer.py` has PyTorch's.

use anyhow::{Context, Result};
use candle_core::{DType, Device, Module, Tensor, Var};
use candle_layers::loss::cross_entropy;
use candle_layers::optim::AdamW;
use candle_layers::{
    Activation, GELU, Generator, Layer, LayerNorm, LayerNormOptions, Linear, LinearOptions, SiLU, impl_layer,
};
use candle_nn::{Optimizer, VarBuilder, VarMap};
use serde::{Deserialize, Serialize};

use crate::common::random;
use crate::common::turns::Step;

const CPU: &Device = &Device::Cpu;

/// Each network's batch, its widths, and whether LayerNorm and GELU stand between its linear layers, or SiLU.
pub const NETWORKS: [(usize, &[usize], bool); 4] = [
    (64, &[64, 128, 128, 10], false),
    (256, &[784, 1024, 1024, 10], false),
    (4096, &[64, 256, 256, 256, 10], false),
    (8192, &[128, 128, 128, 128, 128, 128, 128, 10], true),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Contender {
    Struct,
    Stock,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Work {
    /// A step of AdamW on the cross-entropy of one batch.
    Network { batch: usize, widths: Vec<usize>, normalised: bool, lr: f64 },
    /// One activation many times over, the sum, and a plain `backward()`.
    Chain { activation: String, elements: usize, depth: usize },
}

impl Work {
    pub fn step(self, contender: Contender) -> Result<Step> {
        match self {
            Self::Network { batch, widths, normalised, lr } => network_step(contender, batch, &widths, normalised, lr),
            Self::Chain { activation, elements, depth } => chain_step(activation.parse()?, elements, depth),
        }
    }
}

#[derive(Clone)]
struct Block {
    linear: Linear,
    norm: Option<LayerNorm>,
    activation: Activation,
}

impl_layer!(Block { linear, norm, activation });

#[derive(Clone)]
struct Network {
    blocks: Vec<Block>,
    head: Linear,
}

impl_layer!(Network { blocks, head });

impl Network {
    fn new(widths: &[usize], normalised: bool) -> Result<Self> {
        let mut generator = Generator::new(0);
        let mut linear = |pair: &[usize]| LinearOptions::new(pair[0], pair[1]).build(DType::F32, CPU, &mut generator);
        let mut blocks = Vec::new();
        for pair in widths[..widths.len() - 1].windows(2) {
            let norm = LayerNormOptions::new(vec![pair[1]]);
            blocks.push(Block {
                linear: linear(pair)?,
                norm: if normalised { Some(norm.build(DType::F32, CPU)?) } else { None },
                activation: if normalised { GELU::default().into() } else { SiLU::default().into() },
            });
        }
        Ok(Self { blocks, head: linear(&widths[widths.len() - 2..])? })
    }

    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        let mut x = x.clone();
        for block in &self.blocks {
            x = block.linear.forward(&x)?;
            if let Some(norm) = &block.norm {
                x = norm.forward(&x)?;
            }
            x = block.activation.forward(&x)?;
        }
        self.head.forward(&x)
    }
}

fn stock_network(widths: &[usize], normalised: bool, builder: VarBuilder) -> Result<candle_nn::Sequential> {
    let mut model = candle_nn::seq();
    for (index, pair) in widths.windows(2).enumerate() {
        let builder = builder.pp(index);
        if index > 0 && normalised {
            // candle-nn's LayerNorm would cut the graph.
            let norm = candle_nn::layer_norm(pair[0], 1e-5, builder.pp("norm"))?;
            let weight = norm.weight().clone();
            let bias = norm.bias().context("the norm has a bias")?.clone();
            model = model.add_fn(move |x| candle_nn::ops::layer_norm_slow(x, &weight, &bias, 1e-5)?.gelu_erf());
        } else if index > 0 {
            model = model.add(candle_nn::Activation::Silu);
        }
        model = model.add(candle_nn::linear(pair[0], pair[1], builder)?);
    }
    Ok(model)
}

pub fn network_step(contender: Contender, batch: usize, widths: &[usize], normalised: bool, lr: f64) -> Result<Step> {
    let x = random((batch, widths[0]), DType::F32, 0)?;
    let targets = Tensor::from_iter((0..batch).map(|row| (row % widths[widths.len() - 1]) as u32), CPU)?;
    if contender == Contender::Stock {
        let map = VarMap::new();
        let model = stock_network(widths, normalised, VarBuilder::from_varmap(&map, DType::F32, CPU))?;
        let mut optimiser = None;
        return Ok(Box::new(move || {
            let optimiser = made_once(&mut optimiser, || candle_nn::AdamW::new_lr(map.all_vars(), lr))?;
            Ok(optimiser.backward_step(&candle_nn::loss::cross_entropy(&model.forward(&x)?, &targets)?)?)
        }));
    }

    let network = Network::new(widths, normalised)?;
    let mut optimiser = None;
    Ok(Box::new(move || {
        let optimiser = made_once(&mut optimiser, || AdamW::new_lr(network.trainable_variables(), lr))?;
        Ok(optimiser.backward_step(&cross_entropy(&network.forward(&x)?, &targets)?)?)
    }))
}

/// The first step makes the optimiser, so that its state counts as memory of the step, as PyTorch's does.
fn made_once<T>(slot: &mut Option<T>, make: impl FnOnce() -> candle_core::Result<T>) -> Result<&mut T> {
    Ok(match slot {
        Some(made) => made,
        None => slot.insert(make()?),
    })
}

fn chain_step(activation: Activation, elements: usize, depth: usize) -> Result<Step> {
    let x = Var::from_tensor(&random(elements, DType::F32, 0)?)?;
    Ok(Box::new(move || {
        let y = (0..depth).try_fold(x.as_tensor().clone(), |y, _| activation.forward(&y))?;
        std::hint::black_box(y.sum_all()?.backward()?);
        Ok(())
    }))
}
