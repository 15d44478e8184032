//! Times a whole training step beside stock candle and PyTorch, each in a process of its own.

mod common;

use std::process::Command;

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor};
use candle_layers::{Generator, Layer, LayerConfig, LinearOptions, ModelConfig, SiLU};
use candle_nn::{Optimizer, VarBuilder, VarMap};
use clap::Parser;
use common::{Args, Peer, ROUNDS, Table, figure, geometric_mean, median_seconds, memory_mib, random};
use serde::{Deserialize, Serialize};

const NETWORKS: [(usize, &[usize]); 3] =
    [(64, &[64, 128, 128, 10]), (256, &[784, 1024, 1024, 10]), (4096, &[64, 256, 256, 256, 10])];

#[derive(Serialize, Deserialize)]
struct Request {
    batch: usize,
    widths: Vec<usize>,
    lr: f64,
    budget: f64,
}

/// Answers one request with the seconds of a step and the MiB that the peak added.
fn contend(name: &str) -> Result<()> {
    let Request { batch, widths, lr, budget } =
        serde_json::from_str(&std::io::stdin().lines().next().transpose()?.unwrap_or_default())?;
    let before = memory_mib("VmRSS");
    let x = random((batch, widths[0]), DType::F32, 0)?;
    let targets = Tensor::from_iter((0..batch).map(|row| (row % widths[widths.len() - 1]) as u32), &Device::Cpu)?;

    let seconds = if name == "stock" {
        let (map, mut model) = (VarMap::new(), candle_nn::seq());
        let builder = VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu);
        for (index, pair) in widths.windows(2).enumerate() {
            model = if index > 0 { model.add(candle_nn::Activation::Silu) } else { model };
            model = model.add(candle_nn::linear(pair[0], pair[1], builder.pp(index))?);
        }
        let mut optimiser = candle_nn::AdamW::new_lr(map.all_vars(), lr)?;
        median_seconds(budget, || {
            Ok(optimiser.backward_step(&candle_nn::loss::cross_entropy(&model.forward(&x)?, &targets)?)?)
        })?
    } else {
        let block = |pair: &[usize]| {
            [LayerConfig::Activation(SiLU::default().into()), LayerConfig::Linear(LinearOptions::new(pair[0], pair[1]))]
        };
        let model = ModelConfig::new(widths.windows(2).flat_map(block).skip(1)).build(
            DType::F32,
            &Device::Cpu,
            &mut Generator::new(0),
        )?;
        let mut optimiser = candle_layers::optim::AdamW::new_lr(model.trainable_variables(), lr)?;
        median_seconds(budget, || {
            Ok(optimiser.backward_step(&candle_layers::loss::cross_entropy(&model.forward(&x)?, &targets)?)?)
        })?
    };
    println!("{seconds} {}", memory_mib("VmHWM") - before);
    Ok(())
}

fn main() -> Result<()> {
    let args = Args::parse();
    if let Some(name) = &args.child {
        return contend(name);
    }
    let start = |name: &str| -> Result<Option<Peer>> {
        let mut command = Command::new(std::env::current_exe()?);
        match (name, std::env::var_os("MIMALLOC_LIBRARY")) {
            ("PyTorch", _) => return args.python.as_deref().map(Peer::pytorch).transpose(),
            ("ours with mimalloc", None) => return Ok(None),
            ("ours with mimalloc", Some(library)) => command.env("LD_PRELOAD", library).arg("--child=ours"),
            ("stock candle", _) => command.arg("--child=stock"),
            _ => command.arg("--child=ours"),
        };
        Peer::start(&mut command).map(Some)
    };

    let contenders = ["ours", "ours with mimalloc", "stock candle", "PyTorch"];
    let mut table = Table::new(&["Batch, widths", "step, ms", "× PyTorch", "peak memory, MiB"]);
    let mut ratios = Vec::new();
    for (batch, widths) in NETWORKS {
        let network = format!("{batch}, {}", widths.iter().map(usize::to_string).collect::<Vec<_>>().join("-"));
        if !args.wants(&network) {
            continue;
        }
        // A small learning rate keeps the one batch from being learnt, which would fill the gradients with subnormals.
        let request = serde_json::to_value(Request { batch, widths: widths.into(), lr: 1e-6, budget: 1.0 })?;
        let mut best = [[f64::NAN; 2]; 4];
        for _ in 0..ROUNDS {
            for (name, [seconds, memory]) in contenders.into_iter().zip(&mut best) {
                if let Some(answer) = start(name)?.map(|mut peer| peer.ask(&request)).transpose()? {
                    (*seconds, *memory) = (seconds.min(answer[0]), memory.max(answer[1]));
                }
            }
        }
        for (name, [seconds, memory]) in contenders.into_iter().zip(best) {
            table.row(&format!("{network}: {name}"), &[seconds * 1e3, best[3][0] / seconds, memory]);
        }
        ratios.push(best.map(|[seconds, _]| best[3][0] / seconds));
    }
    for (index, name) in contenders[..3].iter().enumerate() {
        let mean = figure(geometric_mean(ratios.iter().map(|ratios| ratios[index])));
        table.line(format!("| **geometric mean: {name}** | | **{mean}** | |"));
    }
    args.publish("training", &table.0)
}
