//! LoRA, against what `tests/pytorch/peft_cases.py` had PEFT write.

mod attaching;
mod folders;
mod merging;

use std::collections::BTreeMap;

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor};
use candle_layers::lora::{LoraOptions, TargetModules};
use candle_layers::*;

use crate::common::*;
use crate::{CPU, snapshot};

const FOLDER: &str = "tests/data/peft";
const CASES: [&str; 8] =
    ["names", "regex", "all-linear", "embeddings", "tied-head", "dora", "adapted-embedding", "dora-embedding"];

#[derive(Clone)]
struct Block {
    up: Linear,
    down: Linear,
}

impl_layer!(Block { up, down });

#[derive(Clone)]
struct Model {
    embed: Embedding,
    blocks: Vec<Block>,
    norm: LayerNorm,
    head: Linear,
}

impl_layer!(Model { embed, blocks, norm, head });

impl Model {
    fn base(dtype: DType, device: &Device) -> Result<Self> {
        let generator = &mut Generator::new(0);
        let embed = EmbeddingOptions::new(5, 4).build(dtype, device, generator)?;
        let mut block = || -> Result<Block> {
            let up = LinearOptions::new(4, 6).build(dtype, device, generator)?;
            Ok(Block { up, down: LinearOptions::new(6, 4).bias(false).build(dtype, device, generator)? })
        };
        let blocks = vec![block()?, block()?];
        let head = Linear::new(embed.weight().clone(), None);
        let mut model = Self { embed, blocks, norm: LayerNormOptions::new(vec![4]).build(dtype, device)?, head };
        model.load(format!("{FOLDER}/base.safetensors"))?;
        model.eval();
        Ok(model)
    }

    fn adapted(case: &str, dtype: DType, device: &Device) -> Result<Self> {
        let mut model = Self::base(dtype, device)?;
        lora::load(&mut model, format!("{FOLDER}/{case}"))?;
        Ok(model)
    }

    fn run(&self) -> Result<Tensor> {
        let mut x = self.embed.forward(&Tensor::new(&[[0u32, 3, 1], [4, 4, 2]], self.embed.weight().device())?)?;
        for block in &self.blocks {
            x = functional::add(&x, &block.down.forward(&Tanh::default().forward(&block.up.forward(&x)?)?)?)?;
        }
        Ok(self.head.forward(&self.norm.forward(&x)?)?)
    }

    fn loss(&self) -> Result<Tensor> {
        let y = self.run()?.flatten_all()?;
        let weights = vector(&Vec::from_iter((1..=30).map(f64::from)), y.device(), y.dtype());
        Ok((y * weights)?.sum_all()?)
    }

    fn trained(&self) -> BTreeMap<String, Tensor> {
        self.named_parameters().into_iter().filter(|(_, tensor)| tensor.is_variable()).collect()
    }

    fn state(&self) -> (crate::Snapshot, String) {
        (snapshot(self), self.summary())
    }
}

/// PEFT finds no layer's index in a list that is the model's own child.
#[derive(Clone)]
struct Nested {
    model: Model,
}

impl_layer!(Nested { model });

fn answers(case: &str, kind: &str) -> Result<BTreeMap<String, Tensor>> {
    let all = checkpoint::read(format!("{FOLDER}/{case}.safetensors"), CPU)?;
    Ok(all.into_iter().filter_map(|(name, tensor)| Some((name.strip_prefix(kind)?.to_owned(), tensor))).collect())
}

/// Within some steps of `dtype`, at the size of the largest value.
fn check_near(actual: &Tensor, expected: &Tensor, dtype: DType) -> Result<()> {
    let steps = if epsilon(dtype) > 1e-6 { 16.0 } else { 64.0 };
    check_close(&values(actual), &values(expected), 0.0, steps * epsilon(dtype) * largest(&values(expected)))
}

fn options_of(case: &str) -> LoraOptions {
    match case {
        "names" => LoraOptions::new(["up", "blocks.1.down"]).r(2).lora_alpha(5.0).lora_dropout(0.25),
        "regex" => LoraOptions::new(r"(?!.*\.0\.).*\.(up|down)").r(3).use_rslora(true),
        "embeddings" => LoraOptions::new(["up"]).modules_to_save(vec!["embed".into(), "head".into()]),
        "tied-head" => LoraOptions::new(["head"]),
        "dora" => LoraOptions::new(["up", "down"]).r(2).use_dora(true),
        "adapted-embedding" => LoraOptions::new(["embed", "up"]).r(2),
        "dora-embedding" => LoraOptions::new(["embed"]).r(3).use_dora(true),
        "layers" => LoraOptions::new(["up"]).layers_to_transform([1]).layers_pattern(vec!["blocks".into()]),
        _ => LoraOptions::new(TargetModules::AllLinear).r(1).modules_to_save(vec!["norm".into(), "head".into()]),
    }
}
