//! Times transformer encoders, and attention alone, beside PyTorch.

#[path = "../common/mod.rs"]
mod common;
mod work;

use anyhow::Result;
use clap::Parser;
use common::Args;
use common::comparison::{Columns, Comparison, one_variant};
use common::turns::serve_turns;
use work::Work;

fn main() -> Result<()> {
    let args = Args::parse();
    if args.child.is_some() {
        return serve_turns(Work::step);
    }
    let compare = |marker, heading, rows| {
        let comparison = Comparison::new(&args, "benches/transformers_peer.py", heading, Columns::Memory);
        comparison.publish_rows::<Work>(marker, rows, one_variant)
    };
    compare("encoders", "Step", include_str!("encoders.json"))?;
    compare("attention", "Attention, forward and backward", include_str!("attention.json"))
}
