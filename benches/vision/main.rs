//! Times convolutional networks and their layers beside both of PyTorch's layouts, each in a process of its own.

#[path = "../common/mod.rs"]
mod common;
mod networks;

use anyhow::Result;
use clap::Parser;
use common::Args;
use common::comparison::{Columns, Comparison, both_layouts};
use common::turns::serve_turns;
use networks::{NETWORKS, Work};

fn main() -> Result<()> {
    let args = Args::parse();
    if args.child.is_some() {
        return serve_turns(Work::step);
    }
    let comparison = |heading, columns| Comparison::new(&args, "benches/vision_peer.py", heading, columns);

    let mut networks = comparison("Step", Columns::ShareOfPeak);
    for (name, network, batch, size, training) in NETWORKS {
        let work = Work::Network { network, batch, size, training };
        networks.row(name, &work, &both_layouts(&work))?;
    }
    networks.publish("vision")?;

    let critics = comparison("Step with a gradient penalty, 64 × 32²", Columns::Memory);
    critics.publish_rows::<Work>("critics", include_str!("critics.json"), both_layouts)?;
    let layers = comparison("Layer, forward and backward", Columns::Speed);
    layers.publish_rows::<Work>("vision layers", include_str!("layers.json"), both_layouts)
}
