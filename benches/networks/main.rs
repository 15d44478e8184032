//! Times a training step of six networks that lean on the tensor functions, beside their PyTorch twins.

#[path = "../common/mod.rs"]
mod common;
mod models;
mod work;

use anyhow::Result;
use clap::Parser;
use common::turns::{answer_one_request, measure};
use common::{Args, Table, figure, geometric_mean};
use serde_json::Value;
use work::Work;

/// PyTorch has the faster of its memory formats, where there are images.
fn variants(work: &Work) -> Vec<Value> {
    if work.has_images() { vec!["row major".into(), "channels last".into()] } else { vec![Value::Null] }
}

fn main() -> Result<()> {
    let args = Args::parse();
    if args.child.is_some() {
        return answer_one_request(Work::step);
    }
    let mut table = Table::new(&["Step", "ours, ms", "PyTorch, ms", "× its speed", "ours, MiB", "PyTorch, MiB"]);
    let rows: Vec<(String, Work)> = serde_json::from_str(include_str!("networks.json"))?;
    let mut speeds = Vec::new();
    for (name, work) in rows.into_iter().filter(|(name, _)| args.wants(name)) {
        let [ours, theirs] = measure(&args, &work, "benches/networks_peer.py", &variants(&work))?;
        let speed = theirs.seconds / ours.seconds;
        table.row(&name, &[ours.seconds * 1e3, theirs.seconds * 1e3, speed, ours.mib, theirs.mib]);
        speeds.push(speed);
    }
    let worst = figure(speeds.iter().copied().fold(f64::NAN, f64::min));
    table.line(format!("\nThe geometric mean is **{}**, and the worst {worst}.", figure(geometric_mean(speeds))));
    args.publish("networks", &table.0)
}
