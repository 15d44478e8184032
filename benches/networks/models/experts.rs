//! A mixture of experts with top-k routing and a load-balancing loss, with a class for each token.

use candle_core::{DType, Module, Result, Tensor};
use candle_layers::functional::{self as f, Chain, Chainable};
use candle_layers::loss::cross_entropy;
use candle_layers::{LayerNorm, Linear, impl_layer};

use super::{Batch, CLASSES, Network, Parts, Size};

const EXPERTS: usize = 8;
const CHOSEN: usize = 2;
const BALANCE_WEIGHT: f64 = 0.01;

#[derive(Clone)]
struct Expert {
    up: Linear,
    down: Linear,
}

impl_layer!(Expert { up, down });

impl Module for Expert {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        Ok(x.chain().apply(&self.up)?.silu()?.apply(&self.down)?.into_tensor())
    }
}

#[derive(Clone)]
struct Block {
    norm: LayerNorm,
    router: Linear,
    experts: Vec<Expert>,
}

impl_layer!(Block { norm, router, experts });

impl Block {
    fn new(width: usize, parts: &mut Parts) -> Result<Self> {
        Ok(Self {
            norm: parts.layer_norm(width)?,
            router: parts.linear(width, EXPERTS)?,
            experts: parts.repeat(EXPERTS, |parts| {
                Ok(Expert { up: parts.linear(width, 2 * width)?, down: parts.linear(2 * width, width)? })
            })?,
        })
    }

    /// The new tokens, and how unevenly they were routed.
    fn forward(&self, x: &Chain) -> Result<(Chain, Chain)> {
        let tokens = x.apply(&self.norm)?;
        let probabilities = tokens.apply(&self.router)?.softmax(1)?;
        let (gates, choices) = probabilities.topk(CHOSEN, 1)?;
        let gates = gates.div(&gates.sum_keepdim(1)?)?.reshape(((), 1))?;

        let mut slots_of_experts = vec![Vec::new(); EXPERTS];
        for (slot, expert) in (0u32..).zip(choices.flatten_all()?.to_vec1::<u32>()?) {
            slots_of_experts[expert as usize].push(slot);
        }
        let mut mixed = x.zeros_like()?.chain();
        for (expert, slots) in self.experts.iter().zip(slots_of_experts).filter(|(_, slots)| !slots.is_empty()) {
            let rows = Tensor::from_iter(slots.iter().map(|slot| slot / CHOSEN as u32), x.device())?;
            let gates = gates.index_select(&Tensor::new(slots, x.device())?, 0)?;
            let outputs = tokens.index_select(&rows, 0)?.apply(expert)?.mul(&gates)?;
            mixed = mixed.index_add(&rows, &outputs, 0)?;
        }

        let load = f::one_hot(&choices, EXPERTS, x.dtype())?.chain().mean((0, 1))?;
        let imbalance = probabilities.mean(0)?.mul(&load)?.sum_all()?.mul(EXPERTS as f64)?;
        Ok((x.add(&mixed)?, imbalance))
    }
}

#[derive(Clone)]
pub struct Experts {
    blocks: Vec<Block>,
    head: Linear,
}

impl_layer!(Experts { blocks, head });

impl Network for Experts {
    fn new(Size { width, depth }: Size, parts: &mut Parts) -> Result<Self> {
        Ok(Self { blocks: parts.repeat(depth, |parts| Block::new(width, parts))?, head: parts.linear(width, CLASSES)? })
    }

    fn loss(&self, batch: &Batch) -> Result<Tensor> {
        let mut x = batch["tokens"].chain();
        let mut imbalances = Vec::new();
        for block in &self.blocks {
            let imbalance;
            (x, imbalance) = block.forward(&x)?;
            imbalances.push(imbalance);
        }
        let penalty = f::stack(&imbalances, 0)?.chain().sum_all()?.mul(BALANCE_WEIGHT)?.to_dtype(DType::F32)?;
        f::add(&cross_entropy(&self.head.forward(&x)?, &batch["labels"])?, &penalty)
    }
}
