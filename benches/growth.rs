//! How time and memory grow when a model has ten times the layers, and how soon a config past a limit is refused.

mod common;

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_layers::lora::{self, LoraOptions};
use candle_layers::optim::{Optimizer, OptimizerConfig, Run, SGDOptions, Schedule};
use candle_layers::*;
use clap::Parser;
use common::{Args, Peer, ROUNDS, Table, peak_memory_growth};
use serde_json::json;

const CPU: &Device = &Device::Cpu;
const LAYERS: [usize; 2] = [1_000, 10_000];

/// It gets a new model, and a folder that it shares with the other actions.
type Action = fn(&mut Sequential, &Path) -> Result<()>;

const ACTIONS: [(&str, Action); 9] = [
    ("build from a config", |model, _| build(model.len()).map(drop)),
    ("cast, freeze and unfreeze", cast_and_freeze),
    ("print", print),
    ("a group for each layer, and a step", step_with_groups),
    ("save in a shard for each layer", |model, folder| {
        Ok(model.save_to(folder, &SaveOptions::default().max_shard_size(80))?)
    }),
    ("open those shards", |_, folder| Ok(Sequential::open(folder, CPU).map(drop)?)),
    ("attach and save adapters", adapt),
    ("save and resume a run", save_and_resume),
    ("refuse as many LSTMs of 1,024 layers", refuse),
];

fn build(layers: usize) -> Result<Sequential> {
    let config = ModelConfig::new(vec![LayerConfig::Linear(LinearOptions::new(4, 4)); layers]);
    Ok(config.build(DType::F32, CPU, &mut Generator::new(0))?)
}

fn sgd() -> OptimizerConfig {
    OptimizerConfig::new(SGDOptions::default().momentum(0.9))
}

fn cast_and_freeze(model: &mut Sequential, _: &Path) -> Result<()> {
    model.to_dtype(DType::F64)?;
    model.freeze("")?;
    Ok(model.unfreeze("")?)
}

fn print(model: &mut Sequential, _: &Path) -> Result<()> {
    std::hint::black_box(model.summary());
    Ok(())
}

fn step_with_groups(model: &mut Sequential, _: &Path) -> Result<()> {
    let config =
        (0..model.len()).fold(sgd(), |config, index| config.group([format!("{index}.*")], SGDOptions::default()));
    let y = model.forward(&Tensor::ones((1, 4), DType::F32, CPU)?)?;
    Ok(config.build(model)?.backward_step(&y)?)
}

fn adapt(model: &mut Sequential, folder: &Path) -> Result<()> {
    lora::attach(model, &LoraOptions::new("all-linear").r(1), &mut Generator::new(0))?;
    Ok(lora::save(model, folder.join("adapter"))?)
}

fn save_and_resume(model: &mut Sequential, folder: &Path) -> Result<()> {
    Run::new(sgd().build(model)?, Schedule::default(), Generator::new(0)).save(model, folder.join("run"))?;
    Run::resume(model, folder.join("run"))?;
    Ok(())
}

fn refuse(model: &mut Sequential, _: &Path) -> Result<()> {
    let layers = vec![LayerConfig::LSTM(LSTMOptions::new(1, 1).num_layers(1024)); model.len()];
    ensure!(ModelConfig::new(layers).build(DType::F32, CPU, &mut Generator::new(0)).is_err());
    Ok(())
}

/// Answers one request with the seconds that the action took, and the MiB of the model and the action's peak.
fn contend(name: &str) -> Result<()> {
    let (_, action) = ACTIONS.iter().find(|(known, _)| *known == name).context("no such action")?;
    let request = std::io::stdin().lines().next().transpose()?.unwrap_or_default();
    let (layers, folder): (usize, String) = serde_json::from_str(&request)?;
    let (seconds, memory) = peak_memory_growth(|| {
        let mut model = build(layers)?;
        let start = Instant::now();
        action(&mut model, Path::new(&folder))?;
        Ok(start.elapsed().as_secs_f64())
    })?;
    println!("{seconds} {memory}");
    Ok(())
}

fn measure(action: &str, layers: usize, folder: &Path) -> Result<[f64; 2]> {
    let (mut seconds, mut memory) = (f64::NAN, f64::NAN);
    for _ in 0..ROUNDS {
        let mut child = Peer::start(Command::new(std::env::current_exe()?).args(["--child", action]))?;
        let answer = child.ask(&json!([layers, folder.join(layers.to_string())]))?;
        (seconds, memory) = (seconds.min(answer[0]), memory.max(answer[1]));
    }
    Ok([seconds, memory])
}

fn main() -> Result<()> {
    let args = Args::parse();
    if let Some(action) = &args.child {
        return contend(action);
    }
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let mut table =
        Table::new(&["With 10,000 small layers", "time, ms", "× that with 1,000", "memory, MiB", "× that with 1,000"]);
    for (action, _) in ACTIONS.into_iter().filter(|(action, _)| args.wants(action)) {
        let [few, many] = LAYERS.map(|layers| measure(action, layers, folder.path()));
        let (few, many) = (few?, many?);
        table.row(action, &[many[0] * 1e3, many[0] / few[0], many[1], many[1] / few[1]]);
    }
    args.publish("growth", &table.0)
}
