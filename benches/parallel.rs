//! Trains the encoder on one rank and on two, of one thread each, beside PyTorch's DistributedDataParallel over gloo.

mod common;

use std::ffi::OsString;
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Result, ensure};
use candle_layers::Layer;
use candle_layers::optim::{Accumulator, AdamW};
use candle_layers::parallel::{self, LocalLoss, Replica, World};
use clap::Parser;
use common::{Args, ROUNDS, Simd, Table, encoder};
use serde::{Deserialize, Serialize};

const WARM_UP_STEPS: usize = 2;
/// The samples of each rank, and how many steps are timed.
const ROWS: [(usize, usize); 3] = [(16, 7), (4, 19), (1, 49)];
const LENGTH: usize = 128;

/// Each one's name, bytes in a second, and seconds of latency.
const NETWORKS: [(&str, f64, f64); 3] =
    [("1 Gbit/s, 100 µs", 0.125e9, 100e-6), ("10 Gbit/s, 30 µs", 1.25e9, 30e-6), ("100 Gbit/s, 2 µs", 12.5e9, 2e-6)];
const BUCKET_BYTES: f64 = (8 << 20) as f64;

#[derive(Serialize, Deserialize)]
struct Work {
    batch: usize,
    length: usize,
    dropout: f64,
    warm_up_steps: usize,
    steps: usize,
}

/// Rank 0 prints the median seconds of a step.
fn train(work: &Work, world: &World) -> Result<()> {
    let mut model = encoder::model(work.dropout)?;
    let batch = encoder::Batch::new(work.batch, work.length, world.rank() as u64)?;
    let mut replica = Replica::new(world, &mut model)?;
    let mut optimiser = AdamW::new_lr(model.trainable_variables(), 1e-6)?;
    let mut gradients = Accumulator::new(&model);
    let mut times = Vec::new();
    for _ in 0..work.warm_up_steps + work.steps {
        let start = Instant::now();
        replica.backward(&batch.loss(&model)?, LocalLoss::MeanOf(work.batch as f64), &mut gradients)?;
        gradients.step(&mut optimiser)?;
        gradients.zero_grad();
        times.push(start.elapsed().as_secs_f64());
    }
    let timed = &mut times[work.warm_up_steps..];
    timed.sort_by(f64::total_cmp);
    if world.rank() == 0 {
        println!("{}", timed[timed.len() / 2]);
    }
    Ok(())
}

/// Of all `ranks` together, where `program` takes the work as its last argument.
fn samples_per_second(set: Simd, program: &[OsString], ranks: usize, work: &Work) -> Result<f64> {
    let scratch = tempfile::tempdir()?;
    let output = set
        .command("mpirun")
        .args(["-n", &ranks.to_string()])
        .args(program)
        .arg(serde_json::to_string(work)?)
        .env("RAYON_NUM_THREADS", "1")
        .env("RENDEZVOUS_FILE", scratch.path().join("gloo"))
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "{program:?} failed under mpirun");
    let seconds: f64 = String::from_utf8(output.stdout)?.trim().parse()?;
    Ok((ranks * work.batch) as f64 / seconds)
}

/// The share of a step that is not spent on a ring's sums, if none of that overlaps and no rank lags.
fn estimates(step_seconds: f64) -> Result<String> {
    let bytes = (encoder::model(0.0)?.parameter_count() * size_of::<f32>()) as f64;
    let mut table = Table::new(&["Estimate", "8 ranks", "64 ranks", "8, at 100 times the speed", "64, likewise"]);
    let sent = |ranks: f64| 2.0 * (ranks - 1.0) / ranks * bytes;
    table.row("MB that a rank sends in a step", &[8.0, 64.0, 8.0, 64.0].map(|ranks| sent(ranks) / 1e6));
    for (name, bandwidth, latency) in NETWORKS {
        let efficiency = |(ranks, speed): (f64, f64)| {
            let hops = 2.0 * (ranks - 1.0) * (bytes / BUCKET_BYTES).ceil();
            let computing = step_seconds / speed;
            100.0 * computing / (computing + sent(ranks) / bandwidth + hops * latency)
        };
        let cases = [(8.0, 1.0), (64.0, 1.0), (8.0, 100.0), (64.0, 100.0)];
        table.row(&format!("% efficiency at {name}"), &cases.map(efficiency));
    }
    Ok(table.0)
}

fn main() -> Result<()> {
    let args = Args::parse();
    if let Some(work) = &args.child {
        return parallel::run(|world| train(&serde_json::from_str(work)?, world));
    }
    let mut programs = vec![vec![std::env::current_exe()?.into(), "--child".into()]];
    programs.extend(args.python.iter().map(|python| vec![python.into(), "benches/parallel_peer.py".into()]));

    let columns = ["ours, 1 rank", "2 ranks", "gain", "PyTorch, 1 rank", "2 ranks", "gain", "× its speed on 2"];
    let mut table = Table::new(&[&["Samples in a second"], &columns[..]].concat());
    let mut first_step_seconds = None;
    for (set, (batch, steps)) in Simd::all().into_iter().flat_map(|set| ROWS.map(|row| (set, row))) {
        let name = format!("{}, {batch} × {LENGTH} tokens on each rank", set.name());
        if !args.wants(&name) {
            continue;
        }
        let work = Work { batch, length: LENGTH, dropout: 0.0, warm_up_steps: WARM_UP_STEPS, steps };
        let mut best = [[f64::NAN; 2]; 2];
        for _ in 0..ROUNDS {
            for (program, best) in programs.iter().zip(&mut best) {
                for (ranks, best) in (1..).zip(best) {
                    *best = best.max(samples_per_second(set, program, ranks, &work)?);
                }
            }
        }
        let [ours, theirs] = best.map(|[one, two]| [one, two, two / one]);
        table.row(&name, &[&ours[..], &theirs, &[ours[1] / theirs[1]]].concat());
        first_step_seconds.get_or_insert(batch as f64 / ours[0]);
    }
    args.publish("parallel", &table.0)?;
    first_step_seconds.map_or(Ok(()), |seconds| args.publish("parallel estimates", &estimates(seconds)?))
}
