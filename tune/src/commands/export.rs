//! `candle-tune export`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use candle_layers::lora;
use candle_layers::parallel::World;

use crate::console::Console;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// The folder of LoRA adapters, which `train --lora` or PEFT wrote
    adapter: PathBuf,
    /// A new folder, to give mlx-lm as --adapter-path
    #[arg(long, default_value = "out/mlx-adapter", value_name = "DIR")]
    out: PathBuf,
}

pub fn run(args: &Args, world: &World, console: &Console) -> Result<()> {
    ensure!(world.size() == 1, "export runs on one process");
    ensure!(output::is_empty(&args.out)?, "{} has files already; give another --out", args.out.display());
    lora::export_to_mlx(&args.adapter, &args.out)?;
    console.print(format_args!("saved in {}", args.out.display()));
    Ok(())
}
