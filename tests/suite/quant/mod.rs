//! Quantised weights. Their values are those of MLX and bitsandbytes, and all else is held to a model of those values.

mod files;
mod mlx_adapters;
mod training;
mod tree;
mod values;

use candle_core::{DType, Module, Result, Tensor};
use candle_layers::quant::{self, QuantizeOptions};
use candle_layers::*;

use crate::CPU;

/// A language model with a tied head, and one layer whose rows are no whole number of groups.
#[derive(Clone)]
struct Model {
    embed: Embedding,
    up: Linear,
    down: Linear,
    norm: RMSNorm,
    lm_head: Linear,
}

impl_layer!(Model { embed, up, down, norm, lm_head });

impl Model {
    fn new(seed: u64) -> Result<Self> {
        let generator = &mut Generator::new(seed);
        let embed = EmbeddingOptions::new(11, 64).padding_idx(3).build(DType::F32, CPU, generator)?;
        Ok(Self {
            up: LinearOptions::new(64, 24).build(DType::F32, CPU, generator)?,
            down: LinearOptions::new(24, 64).build(DType::F32, CPU, generator)?,
            norm: RMSNormOptions::new(vec![64]).build(DType::F32, CPU)?,
            lm_head: Linear::tied_to(&embed),
            embed,
        })
    }

    fn quantized(seed: u64) -> Result<Self> {
        let mut model = Self::new(seed)?;
        quant::quantize(&mut model, &QuantizeOptions::default()).map(|()| model)
    }

    fn dequantized(&self) -> Result<Self> {
        let mut model = self.clone();
        quant::dequantize(&mut model).map(|()| model)
    }

    fn states(&self, ids: &Tensor) -> Result<Tensor> {
        ids.apply(&self.embed)?.apply(&self.up)?.apply(&Tanh::default())?.apply(&self.down)?.apply(&self.norm)
    }

    fn logits(&self) -> Result<Vec<f64>> {
        Ok(crate::common::values(&self.lm_head.forward(&self.states(&ids())?)?))
    }
}

fn ids() -> Tensor {
    Tensor::new(&[[1u32, 10, 3], [0, 7, 7]], CPU).unwrap()
}

fn names(model: &dyn Layer) -> Vec<String> {
    model.named_parameters().into_iter().map(|(name, _)| name).collect()
}

/// Adapters that change the outputs.
fn attach(model: &mut dyn Layer, targets: &[&str]) -> Result<()> {
    let generator = &mut Generator::new(1);
    lora::attach(model, &lora::LoraOptions::new(targets.to_vec()).r(2).lora_alpha(5.0), generator)?;
    let init = Init::Normal(NormalOptions::default().std(0.1));
    model.trainable_variables().iter().try_for_each(|factor| init.fill(factor, generator))
}
