//! Times candle-transformers' models on `candle_layers::nn`, beside the same source on candle-nn, and beside PyTorch.

#![allow(clippy::duplicate_mod)]

#[path = "../../../../benches/common/mod.rs"]
mod common;

use anyhow::{Context, Result, bail};
use candle_core::{DType, Device};
use candle_layers::{Generator, Init, Layer, NormalOptions, empty_cache};
use candle_nn::{VarBuilder, VarMap};
use clap::Parser;
use common::turns::{Measured, Step, serve_turns, take_turns};
use common::{Args, Simd, Table};
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[path = "."]
mod ours {
    use candle_layers::nn;
    use ported::models;
    pub mod work;
}

#[path = "."]
mod candle {
    use candle_nn as nn;
    use stock::models;
    pub mod work;
}

#[path = "."]
mod slow {
    use candle_nn as nn;
    use unfused::models;
    pub mod work;
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Task {
    Forward,
    Generation,
    Training,
}

#[derive(Serialize, Deserialize)]
struct Work {
    family: String,
    config: Value,
    task: Task,
    batch: usize,
}

/// The name, the family, the batch, and the key in configs.json.
type Row = (&'static str, &'static str, usize, &'static str);

const INFERENCE: [Row; 9] = [
    ("Llama, 4 × 128 tokens", "llama", 4, "llama"),
    ("Qwen3, 4 × 128 tokens", "qwen3", 4, "llama"),
    ("BERT, 8 × 128 tokens", "bert", 8, "bert"),
    ("T5, 4 × 128 tokens", "t5", 4, "t5"),
    ("Whisper, 2 × 10 s", "whisper", 2, "whisper"),
    ("ViT, 8 images", "vit", 8, "vit"),
    ("ConvNeXt, 4 images", "convnext", 4, ""),
    ("ResNet-18, 4 images", "resnet", 4, ""),
    ("EnCodec's encoder, 2 s", "encodec", 1, ""),
];

const GENERATION: [Row; 3] = [
    ("Llama, generating", "llama", 1, "llama"),
    ("Qwen3, generating", "qwen3", 1, "llama"),
    ("Gemma 3, generating", "gemma3", 1, "gemma3"),
];

/// The others don't train on candle-nn's slow ops.
const TRAINED: [&str; 6] = ["llama", "bert", "t5", "whisper", "vit", "convnext"];

/// What `build` asks for, with no zeros, so that no op meets an easy case.
fn random_variables(build: &dyn Fn(VarBuilder<'static>) -> Result<()>) -> Result<VarMap> {
    let variables = VarMap::new();
    build(VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu))?;
    let mut generator = Generator::new(0);
    for (name, weight) in variables.named_parameters() {
        let is_scale = weight.rank() == 1 && !name.ends_with("bias") || name.ends_with("weight_g");
        Init::Normal(NormalOptions::default().mean(is_scale.into()).std(0.02)).fill(&weight, &mut generator)?;
    }
    Ok(variables)
}

/// Each contender's figures, with PyTorch's last.
fn measure<const N: usize>(
    args: &Args,
    set: Simd,
    row: Row,
    task: Task,
    contenders: [&str; N],
) -> Result<[Measured; N]> {
    let (_, family, batch, config) = row;
    let configs: Value = serde_json::from_str(include_str!("configs.json"))?;
    let work = Work { family: family.into(), config: configs[config].clone(), task, batch };
    let command = |contender: &str| match contender {
        "pytorch" => args.python.as_ref().map(|python| Ok(set.pytorch(python, "benches/ported_peer.py"))),
        _ => Some(set.child(contender)),
    };
    let commands = contenders.into_iter().filter_map(command).map(|command| Ok((command?, Value::Null)));
    let results = take_turns(&work, commands.collect::<Result<_>>()?)?;
    Ok(std::array::from_fn(|index| results.get(index).copied().unwrap_or(Measured::NOTHING)))
}

/// Building a model frees much memory, which a step could reuse unseen.
fn serve(step: fn(Work) -> Result<Step>) -> Result<()> {
    serve_turns(|work| {
        let step = step(work)?;
        empty_cache(&Device::Cpu)?;
        Ok(step)
    })
}

fn main() -> Result<()> {
    std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))?;
    let args = Args::parse();
    match args.child.as_deref() {
        Some("ours") => return serve(ours::work::step),
        Some("candle") => return serve(candle::work::step),
        Some("slow") => return serve(slow::work::step),
        Some(other) => bail!("there is no contender {other}"),
        None => {}
    }

    // candle-nn can't be held to an instruction set.
    let sets = Simd::all();
    let (&widest, narrower) = sets.split_last().context("no instruction set")?;

    let mut table =
        Table::new(&["Inference", "ours, ms", "candle-nn, ms", "× its speed", "ours, MiB", "candle-nn, MiB"]);
    let rows =
        INFERENCE.map(|row| (row, Task::Forward)).into_iter().chain(GENERATION.map(|row| (row, Task::Generation)));
    for (row, task) in rows.filter(|(row, _)| args.wants(&format!("inference {}", row.0))) {
        let [ours, theirs] = measure(&args, widest, row, task, ["ours", "candle"])?;
        table.row(
            row.0,
            &[ours.seconds * 1e3, theirs.seconds * 1e3, theirs.seconds / ours.seconds, ours.mib, theirs.mib],
        );
    }
    args.publish("ported inference", &table.0)?;

    let speeds = Simd::headings(&["ms", "× PyTorch's speed"]);
    let others = ["× candle-nn's speed", "MiB", "candle-nn, MiB", "PyTorch, MiB"].map(String::from);
    let mut table = Table::new(&[&["Training step".into()], &speeds[..], &others].concat());
    for row in
        INFERENCE.into_iter().filter(|row| TRAINED.contains(&row.1) && args.wants(&format!("training {}", row.0)))
    {
        let mut figures = Vec::new();
        for &set in narrower {
            let [ours, pytorch] = measure(&args, set, row, Task::Training, ["ours", "pytorch"])?;
            figures.extend([ours.seconds * 1e3, pytorch.seconds / ours.seconds]);
        }
        let [ours, slow, pytorch] = measure(&args, widest, row, Task::Training, ["ours", "slow", "pytorch"])?;
        figures.extend([ours.seconds * 1e3, pytorch.seconds / ours.seconds, slow.seconds / ours.seconds]);
        figures.extend([ours.mib, slow.mib, pytorch.mib]);
        table.row(row.0, &figures);
    }
    args.publish("ported training", &table.0)
}
