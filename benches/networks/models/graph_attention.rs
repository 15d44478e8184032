//! A graph attention network on a list of edges, with a class for each node.

use candle_core::{Module, Result, Tensor};
use candle_layers::functional::{Chain, Chainable};
use candle_layers::loss::cross_entropy;
use candle_layers::{ELU, LeakyReLU, LeakyReLUOptions, Linear, impl_layer};

use super::{Batch, CLASSES, Network, Parts, Size};

const HEADS: usize = 8;

/// For each of `nodes` nodes, the sum of `values` over the edges that lead to it.
fn sum_by_target(values: &Tensor, targets: &Tensor, nodes: usize) -> Result<Chain> {
    let shape = [&[nodes], &values.dims()[1..]].concat();
    Tensor::zeros(shape, values.dtype(), values.device())?.chain().index_add(targets, values, 0)
}

#[derive(Clone)]
struct Block {
    as_source: Tensor,
    as_target: Tensor,
    project: Linear,
    leaky_relu: LeakyReLU,
    elu: ELU,
}

impl_layer!(Block { as_source, as_target, project, leaky_relu, elu });

impl Block {
    fn new(width: usize, parts: &mut Parts) -> Result<Self> {
        Ok(Self {
            as_source: parts.parameter((HEADS, width / HEADS))?,
            as_target: parts.parameter((HEADS, width / HEADS))?,
            project: parts.linear(width, width)?,
            leaky_relu: LeakyReLU::new(LeakyReLUOptions::default().negative_slope(0.2))?,
            elu: ELU::default(),
        })
    }

    fn forward(&self, x: &Chain, sources: &Tensor, targets: &Tensor) -> Result<Chain> {
        let nodes = x.dim(0)?;
        let features = x.apply(&self.project)?.reshape((nodes, HEADS, ()))?;
        let from = features.mul(&self.as_source)?.sum(2)?.index_select(sources, 0)?;
        let to = features.mul(&self.as_target)?.sum(2)?.index_select(targets, 0)?;
        let scores = from.add(&to)?.apply(&self.leaky_relu)?;

        // A softmax over the edges that lead to each node.
        let weights = scores.sub(&scores.detach().max_keepdim(0)?)?.exp()?;
        let weights = weights.div(&sum_by_target(&weights, targets, nodes)?.index_select(targets, 0)?)?;

        let messages = features.index_select(sources, 0)?.mul(&weights.unsqueeze(2)?)?;
        sum_by_target(&messages, targets, nodes)?.flatten_from(1)?.apply(&self.elu)?.add(x)
    }
}

#[derive(Clone)]
pub struct GraphAttention {
    blocks: Vec<Block>,
    head: Linear,
}

impl_layer!(GraphAttention { blocks, head });

impl Network for GraphAttention {
    fn new(Size { width, depth }: Size, parts: &mut Parts) -> Result<Self> {
        Ok(Self { blocks: parts.repeat(depth, |parts| Block::new(width, parts))?, head: parts.linear(width, CLASSES)? })
    }

    fn loss(&self, batch: &Batch) -> Result<Tensor> {
        let mut x = batch["nodes"].chain();
        for block in &self.blocks {
            x = block.forward(&x, &batch["sources"], &batch["targets"])?;
        }
        cross_entropy(&self.head.forward(&x)?, &batch["labels"])
    }
}
