//! `candle-tune merge`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use candle_core::{DType, Device};
use candle_layers::parallel::World;

use super::setup::{note_floats, template_of, today};
use crate::console::Console;
use crate::flags::{self, QuantizeFlags, non_negative};
use crate::memory::Memory;
use crate::output::{self, Output};
use crate::pretrained::{Merge, Pretrained};
use crate::record::Record;

#[derive(clap::Args)]
pub struct Args {
    /// The base model's folder, or its name on the hub
    model: PathBuf,
    /// The folder of LoRA adapters. With --quantize it may be left out
    #[arg(long, required_unless_present = "quantize", value_name = "DIR")]
    adapter: Option<PathBuf>,
    /// The folder to save the merged model in
    #[arg(long, default_value = "out/merged", value_name = "DIR")]
    out: PathBuf,
    /// The dtype to save it in [default: that in which the base is stored]
    #[arg(long, conflicts_with = "quantize", value_parser = flags::dtype, value_name = "DTYPE")]
    save_dtype: Option<DType>,
    #[command(flatten)]
    quantize: QuantizeFlags,
    /// The memory that may be used [default: all of the machine's]
    #[arg(long, value_parser = non_negative(), value_name = "GIB")]
    memory: Option<f64>,
}

pub fn run(args: &Args, world: &World, console: &Console) -> Result<()> {
    ensure!(world.size() == 1, "merge runs on one process");
    let adapter = args.adapter.as_deref();
    let base = Pretrained::open(&args.model, adapter.and_then(template_of))?;
    output::check(&args.out, &base, adapter)?;
    let dtype = args.save_dtype.map_or_else(|| base.stored_dtype(), Ok)?;
    let quantize = args.quantize.options(base.mlx_options().unwrap_or_default());
    if let Some(options) = quantize {
        note_floats(&base, options, console);
    }
    // An adapter fits best the weights that it was trained on.
    let trained_on = adapter.map_or(Ok(quantize), Record::quantization)?;
    let quantizes_first = !base.is_quantized() && quantize.is_some() && trained_on == quantize;
    let merge = Merge { base: &base, dtype, quantize, quantizes_first };
    Memory::of(&Device::Cpu, args.memory, world)?.check_merge(merge.bytes()?)?;
    let model = merge.run(adapter)?;

    let record = Record::new(today(), Record::is_raw(adapter.unwrap_or(base.folder.path()))?, None);
    let _output = Output::create(&args.out, &base, &record, console)?;
    base.save_like(&model, dtype, &args.out)?;
    console.print(format_args!("saved in {}", args.out.display()));
    Ok(())
}
