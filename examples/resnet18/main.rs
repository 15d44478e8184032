//! Runs timm's ResNet-18, or fine-tunes all of it on a folder of pictures.
//!
//! ```sh
//! hf download timm/resnet18.a1_in1k model.safetensors --local-dir out/resnet18
//! cargo run --release --example resnet18 -- out/resnet18 --train pets --out out/pets
//! cargo run --release --example resnet18 -- out/pets photo.jpg
//! ```

#[path = "../common/mod.rs"]
mod common;
mod finetune;
mod folder;
mod images;
mod model;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use candle_layers::{Generator, Init, Layer, NormalOptions, SaveOptions, checkpoint};
use clap::Parser;
use model::ResNet;
use serde::Deserialize;

/// Runs ResNet-18 and prints each image's five likeliest classes, or fine-tunes it.
#[derive(Parser)]
struct Args {
    /// The downloaded folder of timm/resnet18.a1_in1k, or one that --train saved
    model: PathBuf,
    /// Pictures to classify: JPEG, PNG, WebP or BMP [default: one image of noise]
    pictures: Vec<PathBuf>,
    /// Instead, a safetensors file whose "images" are normalised, of shape (N, 3, H, W)
    #[arg(long, conflicts_with = "pictures")]
    images: Option<PathBuf>,
    /// A safetensors file to write the "logits" to
    #[arg(long)]
    logits: Option<PathBuf>,
    /// cpu, cuda or metal
    #[arg(long, default_value = "cpu", value_parser = common::parse_device)]
    device: Device,
    #[command(flatten)]
    finetune: finetune::Args,
}

/// What this example reads of timm's `config.json`.
#[derive(Deserialize)]
struct Config {
    num_classes: u16,
    #[serde(default)]
    label_names: Vec<String>,
    pretrained_cfg: Preprocessing,
}

#[derive(Deserialize)]
struct Preprocessing {
    input_size: [u16; 3],
}

impl Config {
    /// ImageNet's, if the model has none.
    fn of(model: &Path) -> Result<Self> {
        let path = if model.is_dir() { model.join("config.json") } else { model.with_file_name("config.json") };
        let bytes = checkpoint::read_bytes(&path);
        if bytes.is_err() && !path.exists() {
            let pretrained_cfg = Preprocessing { input_size: [3, 224, 224] };
            return Ok(Self { num_classes: 1000, label_names: Vec::new(), pretrained_cfg });
        }
        serde_json::from_slice(&bytes?).with_context(|| path.display().to_string())
    }
}

fn input(args: &Args, size: u16) -> Result<Tensor> {
    if let Some(path) = &args.images {
        let images = checkpoint::read(path, &args.device)?.remove("images").context("the file has no \"images\"")?;
        return Ok(images.to_dtype(DType::F32)?);
    }
    if args.pictures.is_empty() {
        println!("no picture was given, so the input is noise");
        let shape = (1, 3, size.into(), size.into());
        return Ok(Init::Normal(NormalOptions::default()).sample(
            shape,
            DType::F32,
            &args.device,
            &mut Generator::new(0),
        )?);
    }
    let pictures = args.pictures.iter().map(|path| images::read_picture(path, size.into()));
    let pictures: Vec<Tensor> = pictures.collect::<Result<_>>()?;
    Ok(images::batch(&Vec::from_iter(&pictures), &args.device)?)
}

fn main() -> Result<()> {
    let args = Args::parse();
    let config = Config::of(&args.model)?;
    let mut model = ResNet::new(config.num_classes.into(), &args.device, &mut Generator::new(0))?;
    model.load(&args.model)?;
    println!("loaded {} parameters", model.parameter_count());
    if let Some(folder) = &args.finetune.train {
        return finetune::run(model, folder, &args.finetune, &args.device);
    }

    let logits = model.inference_copy()?.forward_t(&input(&args, config.pretrained_cfg.input_size[2])?, false)?;
    let rankings = logits.to_device(&Device::Cpu)?.arg_sort_last_dim(false)?.to_vec2::<u32>()?;
    for (index, ranking) in rankings.iter().enumerate() {
        if let Some(path) = args.pictures.get(index) {
            print!("{}: ", path.display());
        }
        let name = |&class: &u32| config.label_names.get(class as usize).cloned().unwrap_or_else(|| class.to_string());
        println!("likeliest classes: [{}]", Vec::from_iter(ranking.iter().take(5).map(name)).join(", "));
    }
    if let Some(path) = &args.logits {
        checkpoint::save(&[("logits".into(), logits)], path, &SaveOptions::default())?;
    }
    Ok(())
}
