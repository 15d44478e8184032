//! Times a training step of six networks that lean on the tensor functions, beside their PyTorch twins.

#[path = "../common/mod.rs"]
mod common;
mod models;
mod work;

use anyhow::Result;
use clap::Parser;
use common::Args;
use common::comparison::{Columns, Comparison, both_layouts, one_variant};
use common::turns::serve_turns;
use work::Work;

fn main() -> Result<()> {
    let args = Args::parse();
    if args.child.is_some() {
        return serve_turns(Work::step);
    }
    let variants = |work: &Work| if work.has_images() { both_layouts(work) } else { one_variant(work) };
    let comparison = Comparison::new(&args, "benches/networks_peer.py", "Step", Columns::Memory);
    comparison.publish_rows("networks", include_str!("networks.json"), variants)
}
