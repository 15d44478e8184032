//! A stage of ConvNeXt V2, with its global response norm, as a classifier.

use candle_core::{D, Module, Result, Tensor};
use candle_layers::functional::Chainable;
use candle_layers::loss::cross_entropy;
use candle_layers::{Conv2d, Conv2dOptions, LayerNorm, Linear, impl_layer};

use super::{Batch, CLASSES, Network, Parts, Size};

#[derive(Clone)]
struct GlobalResponseNorm {
    gamma: Tensor,
    beta: Tensor,
}

impl_layer!(GlobalResponseNorm { gamma, beta });

impl Module for GlobalResponseNorm {
    /// `x` is (batch, height, width, channels).
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let norms = x.chain().vector_norm_keepdim(2.0, (1, 2))?;
        let shares = norms.div(&(norms.mean_keepdim(D::Minus1)? + 1e-6)?)?;
        Ok(x.chain().mul(&shares)?.mul(&self.gamma)?.add(&self.beta)?.add(x)?.into_tensor())
    }
}

#[derive(Clone)]
struct Block {
    depthwise: Conv2d,
    norm: LayerNorm,
    up: Linear,
    response: GlobalResponseNorm,
    down: Linear,
}

impl_layer!(Block { depthwise, norm, up, response, down });

impl Block {
    fn new(width: usize, parts: &mut Parts) -> Result<Self> {
        Ok(Self {
            depthwise: parts.conv(Conv2dOptions::new(width, width, 7).padding(3).groups(width))?,
            norm: parts.layer_norm(width)?,
            up: parts.linear(width, 4 * width)?,
            response: GlobalResponseNorm { gamma: parts.parameter(4 * width)?, beta: parts.parameter(4 * width)? },
            down: parts.linear(4 * width, width)?,
        })
    }
}

impl Module for Block {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let y = x.chain().apply(&self.depthwise)?.permute((0, 2, 3, 1))?.apply(&self.norm)?;
        let y = y.apply(&self.up)?.gelu_erf()?.apply(&self.response)?.apply(&self.down)?;
        Ok(y.permute((0, 3, 1, 2))?.add(x)?.into_tensor())
    }
}

#[derive(Clone)]
pub struct ConvNeXt {
    stem: Conv2d,
    blocks: Vec<Block>,
    norm: LayerNorm,
    head: Linear,
}

impl_layer!(ConvNeXt { stem, blocks, norm, head });

impl Network for ConvNeXt {
    fn new(Size { width, depth }: Size, parts: &mut Parts) -> Result<Self> {
        Ok(Self {
            stem: parts.conv(Conv2dOptions::new(3, width, 4).stride(4))?,
            blocks: parts.repeat(depth, |parts| Block::new(width, parts))?,
            norm: parts.layer_norm(width)?,
            head: parts.linear(width, CLASSES)?,
        })
    }

    fn loss(&self, batch: &Batch) -> Result<Tensor> {
        let mut x = batch["images"].chain().apply(&self.stem)?;
        for block in &self.blocks {
            x = x.apply(block)?;
        }
        let logits = x.mean((2, 3))?.apply(&self.norm)?.apply(&self.head)?;
        cross_entropy(&logits, &batch["labels"])
    }
}
