//! How a training step's time and memory grow at ten times the batch, the length or the depth.

mod common;
#[allow(dead_code, reason = "it takes only the steps")]
#[path = "training/contenders.rs"]
mod mlps;
#[allow(dead_code, reason = "it takes only the steps")]
#[path = "vision/networks.rs"]
mod vision;

use anyhow::Result;
use clap::Parser;
use common::turns::{Step, serve_turns, take_turns, training_step};
use common::{Args, Simd, Table, encoder};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use vision::Network;

#[derive(Serialize, Deserialize)]
enum Work {
    Mlp { batch: usize },
    Vision { network: Network, batch: usize, size: usize },
    Encoder { batch: usize, length: usize, depth: usize },
}

/// Its name, and its work at a scale of 1 or 10.
type Row = (&'static str, fn(usize) -> Work);

const ROWS: [Row; 7] = [
    ("MLP, batch 4,096", |scale| Work::Mlp { batch: 4096 * scale }),
    ("plain, batch 64", |scale| Work::Vision { network: Network::Plain, batch: 64 * scale, size: 32 }),
    ("separable, batch 16", |scale| Work::Vision { network: Network::Separable, batch: 16 * scale, size: 96 }),
    ("separable, batch 40", |scale| Work::Vision { network: Network::Separable, batch: 40 * scale, size: 96 }),
    ("encoder, batch 16", |scale| Work::Encoder { batch: 16 * scale, length: 128, depth: 4 }),
    ("encoder, length 256", |scale| Work::Encoder { batch: 4, length: 256 * scale, depth: 4 }),
    ("encoder, depth 4", |scale| Work::Encoder { batch: 16, length: 128, depth: 4 * scale }),
];

impl Work {
    fn step(self) -> Result<Step> {
        match self {
            Self::Mlp { batch } => {
                mlps::network_step(mlps::Contender::Struct, batch, &[64, 256, 256, 256, 10], false, 1e-6)
            }
            Self::Vision { network, batch, size } => {
                vision::Work::Network { network, batch, size, training: true }.step()
            }
            Self::Encoder { batch, length, depth } => {
                let batch = encoder::Batch::new(batch, length, 0)?;
                Ok(training_step(encoder::of_depth(depth, 0.0)?, move |model| batch.loss(model)))
            }
        }
    }

    /// In proportion to its multiplications. For a token, a layer has 12 matrices of its width, and attention's two.
    fn size(&self) -> f64 {
        let size = match *self {
            Self::Mlp { batch } | Self::Vision { batch, .. } => batch,
            Self::Encoder { batch, length, depth } => batch * length * depth * (12 * encoder::WIDTH + 2 * length),
        };
        size as f64
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    if args.child.is_some() {
        return serve_turns(Work::step);
    }
    let headings = [vec!["At ten times the size".into(), "× the work".into()], Simd::headings(&["× the time"])];
    let mut table = Table::new(&[headings.concat(), vec!["× the memory".into()]].concat());
    for (name, work) in ROWS.into_iter().filter(|(name, _)| args.wants(name)) {
        let measure = |scale| {
            let contenders = Simd::all().into_iter().map(|set| Ok((set.child("ours")?, Value::Null)));
            take_turns(&work(scale), contenders.collect::<Result<_>>()?)
        };
        let (small, large) = (measure(1)?, measure(10)?);
        let mut figures = vec![work(10).size() / work(1).size()];
        figures.extend(small.iter().zip(&large).map(|(small, large)| large.seconds / small.seconds));
        figures.push(small.iter().zip(&large).map(|(small, large)| large.mib / small.mib).fold(f64::NAN, f64::max));
        table.row(name, &figures);
    }
    args.publish("scaling", &table.0)
}
