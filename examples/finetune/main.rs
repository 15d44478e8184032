//! Fine-tunes a small Llama on a text file, and saves a folder that `transformers` loads.
//!
//! ```sh
//! hf download HuggingFaceTB/SmolLM2-135M-Instruct --include '*.json' --include model.safetensors --local-dir out/smollm2
//! cargo run --release --example finetune -- out/smollm2 notes.txt --freeze model.embed_tokens --freeze-blocks 20
//! ```

#[path = "../common/mod.rs"]
mod common;
mod llama;

use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Error, Result, ensure};
use candle_core::{DType, Device, Module, Tensor};
use candle_layers::loss::cross_entropy;
use candle_layers::optim::{Accumulator, AdamW};
use candle_layers::{Generator, Init, Layer, SaveOptions, autograd, checkpoint, defer_checks};
use candle_nn::VarMap;
use clap::Parser;
use llama::Llama;
use tokenizers::Tokenizer;

/// Fine-tunes a Llama model, such as HuggingFaceTB/SmolLM2-135M-Instruct, in f32.
#[derive(Parser)]
struct Args {
    /// The model's downloaded folder
    model: PathBuf,
    /// The text to learn from
    text: PathBuf,
    /// The folder to save the tuned model in
    #[arg(long, default_value = "out/finetuned")]
    out: PathBuf,
    /// A layer or parameter to leave as it is, such as model.embed_tokens. May be repeated
    #[arg(long)]
    freeze: Vec<String>,
    /// How many of the first decoder blocks to leave as they are
    #[arg(long, default_value_t = 0)]
    freeze_blocks: usize,
    /// The number of optimiser steps
    #[arg(long, default_value_t = 20)]
    steps: usize,
    /// Print the loss once in this many steps. Each time waits for a GPU
    #[arg(long, default_value = "1")]
    log_every: NonZeroUsize,
    /// Sequences in a step
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..))]
    batch: u16,
    /// Tokens in a sequence
    #[arg(long, default_value_t = 128, value_parser = clap::value_parser!(u16).range(1..=8192))]
    length: u16,
    /// The learning rate
    #[arg(long, default_value_t = 1e-4)]
    lr: f64,
    /// The seed of the order in which the text is read
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// cpu, cuda or metal
    #[arg(long, default_value = "cpu", value_parser = common::parse_device)]
    device: Device,
    /// A safetensors file to write the first step's tokens, loss and gradients to
    #[arg(long)]
    first_step: Option<PathBuf>,
}

fn read_text(path: &Path) -> Result<String> {
    Ok(encoding_rs::UTF_8.decode(&fs::read(path).with_context(|| path.display().to_string())?).0.into_owned())
}

/// The text cut into rows of `length + 1` tokens: each input, shifted by one, is its target.
fn sequences(args: &Args) -> Result<Tensor> {
    let tokenizer: Tokenizer = read_text(&args.model.join("tokenizer.json"))?.parse().map_err(Error::msg)?;
    let encoding = tokenizer.encode(read_text(&args.text)?, false).map_err(Error::msg)?;
    let (tokens, length) = (encoding.get_ids(), usize::from(args.length) + 1);
    ensure!(
        tokens.len() >= length,
        "{} has {} tokens, and one sequence takes {length}",
        args.text.display(),
        tokens.len()
    );
    Ok(Tensor::from_slice(&tokens[..tokens.len() / length * length], ((), length), &args.device)?)
}

fn save_first_step(
    path: &Path,
    tokens: &Tensor,
    loss: &Tensor,
    model: &Llama,
    gradients: &Accumulator,
) -> candle_core::Result<()> {
    let mut tensors = vec![("tokens".to_owned(), tokens.to_dtype(DType::I64)?), ("loss".to_owned(), loss.clone())];
    tensors.extend(
        model
            .named_parameters()
            .into_iter()
            .filter_map(|(name, _)| Some((name.clone(), gradients.get(&name)?.clone()))),
    );
    checkpoint::save(&tensors, path, &SaveOptions::default())
}

fn save(model: &Llama, mut config: serde_json::Value, args: &Args) -> Result<()> {
    // Each tensor once: `transformers` ties the head again from the config.
    checkpoint::save(&model.named_parameters(), args.out.join("model.safetensors"), &SaveOptions::default())?;
    for key in ["torch_dtype", "dtype"] {
        config.get_mut(key).into_iter().for_each(|dtype| *dtype = "float32".into());
    }
    fs::write(args.out.join("config.json"), serde_json::to_string_pretty(&config)?)?;
    for name in [
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "chat_template.jinja",
    ] {
        // Read whole first, because the two folders may be one.
        if let Ok(bytes) = fs::read(args.model.join(name)) {
            fs::write(args.out.join(name), bytes)?;
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let args = Args::parse();
    let sequences = sequences(&args)?;
    let config: serde_json::Value =
        serde_json::from_str(&read_text(&args.model.join("config.json"))?).context("config.json")?;
    fs::create_dir_all(&args.out).with_context(|| args.out.display().to_string())?;

    let mut generator = Generator::new(args.seed);
    let builder = Init::Zeros.var_builder(&VarMap::new(), DType::F32, &args.device, &mut generator);
    let mut model = Llama::new(serde_json::from_value(config.clone()).context("config.json")?, builder)?;
    model.load(&args.model)?;
    for path in args.freeze.iter().cloned().chain((0..args.freeze_blocks).map(|index| format!("model.layers.{index}")))
    {
        model.freeze(&path)?;
    }
    let trainable: usize = model.trainable_variables().iter().map(|variable| variable.elem_count()).sum();
    ensure!(trainable > 0, "every parameter is frozen");
    println!("training {trainable} of {} parameters on {} sequences", model.parameter_count(), sequences.dim(0)?);

    let mut optimiser = AdamW::new_lr(model.trainable_variables(), args.lr)?;
    let mut gradients = Accumulator::new(&model);
    let count = u32::try_from(sequences.dim(0)?)?;
    let mut order = std::iter::repeat_with(|| generator.permutation(count)).flatten();
    let mut seconds = Vec::new();
    for first in (1..=args.steps).step_by(args.log_every.get()) {
        let last = args.steps.min(first.saturating_add(args.log_every.get() - 1));
        let start = Instant::now();
        let mut take_step = |step| {
            let chosen = Tensor::from_iter(order.by_ref().take(args.batch.into()), &args.device)?;
            let tokens = sequences.index_select(&chosen, 0)?;
            let shifted = |by| tokens.narrow(1, by, args.length.into());
            let loss = cross_entropy(&model.forward(&shifted(0)?)?.flatten_to(1)?, &shifted(1)?.flatten_all()?)?;
            gradients.add(&autograd::backward(&loss)?)?;
            if let (1, Some(path)) = (step, &args.first_step) {
                save_first_step(path, &tokens, &loss, &model, &gradients)?;
            }
            let norm = gradients.clip_norm_on_device(1.0)?;
            gradients.step(&mut optimiser)?;
            gradients.zero_grad();
            Ok([loss.detach(), norm])
        };
        // On a GPU the host waits only to print.
        let [loss, norm] = defer_checks(|| {
            for step in first..last {
                take_step(step)?;
            }
            take_step(last)
        })?;
        println!("step {last}: loss {:.4}, gradient norm {:.3}", loss.to_scalar::<f32>()?, norm.to_scalar::<f32>()?);
        seconds.push(start.elapsed().as_secs_f64() / (last - first + 1) as f64);
    }

    save(&model, config, &args)?;
    println!("saved in {}", args.out.display());
    seconds.sort_by(f64::total_cmp);
    if let Some(median) = seconds.get(seconds.len() / 2) {
        println!("{:.1} tokens per second", f64::from(args.batch) * f64::from(args.length) / median);
    }
    Ok(())
}
