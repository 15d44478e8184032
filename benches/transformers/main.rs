//! Times transformer encoders, and attention alone, beside PyTorch.

#[path = "../common/mod.rs"]
mod common;
mod work;

use anyhow::Result;
use clap::Parser;
use common::turns::{answer_one_request, measure};
use common::{Args, Table};
use serde_json::Value;
use work::Work;

fn compare(args: &Args, marker: &str, heading: &str, rows: &str) -> Result<()> {
    let mut table = Table::new(&[heading, "ours, ms", "PyTorch, ms", "× its speed", "ours, MiB", "PyTorch, MiB"]);
    let rows: Vec<(String, Work)> = serde_json::from_str(rows)?;
    for (name, work) in rows.into_iter().filter(|(name, _)| args.wants(name)) {
        let [ours, theirs] = measure(args, &work, "benches/transformers_peer.py", &[Value::Null])?;
        let speed = theirs.seconds / ours.seconds;
        table.row(&name, &[ours.seconds * 1e3, theirs.seconds * 1e3, speed, ours.mib, theirs.mib]);
    }
    args.publish(marker, &table.0)
}

fn main() -> Result<()> {
    let args = Args::parse();
    if args.child.is_some() {
        return answer_one_request(Work::step);
    }
    compare(&args, "encoders", "Step", include_str!("encoders.json"))?;
    compare(&args, "attention", "Attention, forward and backward", include_str!("attention.json"))
}
