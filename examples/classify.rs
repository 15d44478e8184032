//! Classifies held-out samples with a saved model.

mod common;

use std::path::PathBuf;

use anyhow::Result;
use candle_core::{DType, Device};
use candle_layers::{Generator, Layer, ModelConfig, SaveOptions, Sequential, SoftmaxOptions, checkpoint, softmax};
use clap::Parser;
use common::data::Dataset;

/// Classifies the held-out fifth of a data file with a model that `train` saved.
#[derive(Parser)]
struct Args {
    /// The model's file or folder [default: models/digits]
    #[arg(long)]
    model: Option<PathBuf>,
    /// The model's config, for weights that don't carry one, such as PyTorch's
    #[arg(long)]
    config: Option<PathBuf>,
    /// A data file, as for `train` [default: the digits]
    #[arg(long)]
    data: Option<PathBuf>,
    /// How many samples to show
    #[arg(long, default_value_t = 3)]
    show: usize,
    /// A safetensors file to write all the held-out samples' "logits" to
    #[arg(long)]
    logits: Option<PathBuf>,
    /// cpu, cuda or metal
    #[arg(long, default_value = "cpu", value_parser = common::parse_device)]
    device: Device,
}

/// Draws an 8 × 8 image whose values run from 0 to 1.
fn draw(pixels: &[f32]) {
    for row in pixels.chunks(8) {
        let shade = |pixel: &f32| ["  ", "░░", "▒▒", "▓▓", "██"][(pixel.clamp(0.0, 1.0) * 4.0).round() as usize];
        println!("{}", row.iter().map(shade).collect::<String>());
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    let weights = args.model.unwrap_or_else(|| common::digits("model.safetensors"));
    let mut model = match args.config {
        None => Sequential::open(weights, &args.device)?,
        Some(config) => {
            let mut model = ModelConfig::from_file(config)?.build(DType::F32, &args.device, &mut Generator::new(0))?;
            model.load(weights).map(|()| model)?
        }
    };
    model.to_dtype(DType::F32)?;
    let model = model.inference_copy()?;
    let is_digits = args.data.is_none();
    let (_, held_out) =
        Dataset::read(&args.data.unwrap_or_else(|| common::digits("data.safetensors")), &args.device)?.split()?;

    let logits = model.forward(&held_out.inputs)?;
    if let Some(path) = &args.logits {
        checkpoint::save(&[("logits".into(), logits.clone())], path, &SaveOptions::default())?;
    }
    let chances = softmax(&logits, SoftmaxOptions::default().dim(-1))?.to_vec2::<f32>()?;
    for (index, label) in held_out.labels.to_vec1::<u32>()?.into_iter().enumerate().take(args.show) {
        if is_digits {
            draw(&held_out.inputs.get(index)?.to_vec1()?);
        }
        if let Some((class, chance)) = chances[index].iter().enumerate().max_by(|a, b| a.1.total_cmp(b.1)) {
            println!("predicted {class} ({:.1}%), labelled {label}\n", 100.0 * chance);
        }
    }
    println!("accuracy {:.1}%", held_out.accuracy(&model)?);
    Ok(())
}
