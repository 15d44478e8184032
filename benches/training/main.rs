//! Times whole training steps beside stock candle and PyTorch, each contender in a process of its own.

#[path = "../common/mod.rs"]
mod common;
mod contenders;

use anyhow::{Context, Result};
use clap::Parser;
use common::comparison::{Columns, Comparison, one_variant};
use common::turns::{serve_turns, take_turns};
use common::{Args, Simd, Table};
use contenders::{Contender, NETWORKS, Work};
use serde_json::Value;

const SCRIPT: &str = "benches/training_peer.py";

/// Each chain's activation, its number of elements, and its depth. Under ReLU nothing fades into subnormals.
const CHAINS: [(&str, usize, usize); 7] = [
    ("silu", 1 << 20, 16),
    ("gelu", 1 << 20, 16),
    ("tanh", 1 << 20, 16),
    ("relu", 1 << 20, 16),
    ("relu", 1 << 20, 160),
    ("relu", 1 << 10, 1_000),
    ("relu", 1 << 10, 10_000),
];

fn networks() -> [(String, Work); NETWORKS.len()] {
    NETWORKS.map(|(batch, widths, normalised)| {
        let widths_text = widths.iter().map(usize::to_string).collect::<Vec<_>>().join("-");
        let name = format!("{batch}, {widths_text}, {}", if normalised { "LayerNorm and GELU" } else { "SiLU" });
        // A small learning rate keeps the one batch from being learnt, which would fill the gradients with subnormals.
        (name, Work::Network { batch, widths: widths.into(), normalised, lr: 1e-6 })
    })
}

fn compare_with_pytorch(args: &Args) -> Result<()> {
    let mut comparison = Comparison::new(args, SCRIPT, "Batch, widths", Columns::Memory);
    networks().iter().try_for_each(|(name, work)| comparison.row(name, work, &one_variant(work)))?;
    comparison.publish("training")
}

/// candle can't be held to an instruction set, so both sides have the widest.
fn compare_with_candle(args: &Args) -> Result<()> {
    let widest = *Simd::all().last().context("no instruction set")?;
    let mut table = Table::new(&["Batch, widths", "× stock candle's speed", "× its memory"]);
    for (name, work) in networks().iter().filter(|(name, _)| args.wants(name)) {
        let results =
            take_turns(work, vec![(widest.child("ours")?, Value::Null), (widest.child("stock")?, Value::Null)])?;
        let (ours, stock) = (results[0], results[1]);
        table.row(name, &[stock.seconds / ours.seconds, ours.mib / stock.mib]);
    }
    args.publish("stock training", &table.0)
}

/// Shows whether time and memory grow in step with the depth of a graph.
fn compare_chains(args: &Args) -> Result<()> {
    let mut comparison = Comparison::new(args, SCRIPT, "Chain", Columns::Memory);
    for (activation, elements, depth) in CHAINS {
        let work = Work::Chain { activation: activation.into(), elements, depth };
        comparison.row(&format!("{depth} × {activation} on {elements} floats"), &work, &one_variant(&work))?;
    }
    comparison.publish("chains")
}

fn main() -> Result<()> {
    let args = Args::parse();
    if let Some(name) = &args.child {
        let contender = if name == "stock" { Contender::Stock } else { Contender::Struct };
        return serve_turns(|work: Work| work.step(contender));
    }
    compare_with_pytorch(&args)?;
    compare_with_candle(&args)?;
    compare_chains(&args)
}
