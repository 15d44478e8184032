//! Times optimisers, losses, recurrent layers and composed layers beside PyTorch.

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
        let comparison = Comparison::new(&args, "benches/recipe_peer.py", heading, Columns::Speed);
        comparison.publish_rows::<Work>(marker, rows, one_variant)
    };
    compare("optimisers", "Step, on 10M parameters", include_str!("optimisers.json"))?;
    compare("losses", "Loss, forward and backward", include_str!("losses.json"))?;
    compare("composed", "Forward and backward", include_str!("composed.json"))?;
    compare("recurrent", "Training step", include_str!("recurrent.json"))
}
