//! Times optimisers, losses and recurrent layers beside PyTorch.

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
    let mut table = Table::new(&[heading, "ours, ms", "PyTorch, ms", "× its speed"]);
    let rows: Vec<(String, Work)> = serde_json::from_str(rows)?;
    for (name, work) in rows.into_iter().filter(|(name, _)| args.wants(name)) {
        let [ours, theirs] = measure(args, &work, "benches/recipe_peer.py", &[Value::Null])?;
        table.row(&name, &[ours.seconds * 1e3, theirs.seconds * 1e3, theirs.seconds / ours.seconds]);
    }
    args.publish(marker, &table.0)
}

fn main() -> Result<()> {
    let args = Args::parse();
    if args.child.is_some() {
        return answer_one_request(Work::step);
    }
    compare(&args, "optimisers", "Step, on 10M parameters", include_str!("optimisers.json"))?;
    compare(&args, "losses", "Loss, forward and backward", include_str!("losses.json"))?;
    compare(&args, "recurrent", "Training step", include_str!("recurrent.json"))
}
