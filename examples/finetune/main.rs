//! Fine-tunes a small Llama on a text file, and saves a folder that `transformers` loads.
//!
//! ```sh
//! hf download HuggingFaceTB/SmolLM2-135M-Instruct --include '*.json' --include model.safetensors --local-dir out/smollm2
//! cargo run --release --example finetune -- out/smollm2 notes.txt --freeze model.embed_tokens --freeze-blocks 20
//! cargo run --release --example finetune -- out/smollm2 notes.txt --lora
//! ```
//!
//! Built with `--features mpi` or `nccl`, it also runs under `mpirun`.

mod adapters;
#[path = "../common/mod.rs"]
mod common;
mod llama;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Instant;

use adapters::LoraArgs;
use anyhow::{Context, Error, Result, ensure};
use candle_core::{DType, Device, IndexOp, Tensor};
use candle_layers::optim::{Accumulator, AdamW};
use candle_layers::parallel::{self, LocalLoss, Replica, World};
use candle_layers::{Generator, Init, Layer, LoadOptions, NormalOptions, build_and_load, defer_checks, lora};
use candle_nn::VarMap;
use clap::Parser;
use common::hub::{Folder, check_finite, save_step};
use common::{read_text, report};
use llama::Llama;
use tokenizers::Tokenizer;

const MAX_GRADIENT_NORM: f64 = 1.0;
const TOKENS_IN_THE_DEFAULT_PROMPT: usize = 16;

/// Fine-tunes a Llama model, such as HuggingFaceTB/SmolLM2-135M-Instruct.
#[derive(Parser)]
struct Args {
    /// The model's downloaded folder
    model: PathBuf,
    /// The text to learn from
    text: PathBuf,
    /// The folder to save the tuned model in. A model that is there is replaced [default: out/finetuned, or
    /// out/adapter]
    #[arg(long)]
    out: Option<PathBuf>,
    /// A layer or parameter to leave as it is, such as model.embed_tokens, with whatever is tied to it. May be
    /// repeated
    #[arg(long)]
    freeze: Vec<String>,
    /// How many of the first decoder blocks to leave as they are
    #[arg(long, default_value_t = 0)]
    freeze_blocks: usize,
    /// The number of optimiser steps
    #[arg(long, default_value_t = 20)]
    steps: usize,
    /// Show the loss once in this many steps. Each time waits for a GPU
    #[arg(long, default_value = "1")]
    log_every: NonZeroUsize,
    /// Sequences in a step, on all ranks together
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..))]
    batch: u16,
    /// Tokens in a sequence
    #[arg(long, default_value_t = 128, value_parser = clap::value_parser!(u16).range(1..=8192))]
    length: u16,
    /// The learning rate
    #[arg(long, default_value_t = 1e-4)]
    lr: f64,
    /// The seed of the order in which the text is read, of new adapters and of their dropout
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// f32, bf16, f16 or f64: that of the weights, the activations and the saved model
    #[arg(long, default_value = "f32", value_parser = common::parse_dtype)]
    dtype: DType,
    /// Run each block again in the backward pass, which saves most of the activations' memory
    #[arg(long)]
    recompute: bool,
    /// What the model continues before and after tuning [default: the start of the text]
    #[arg(long)]
    prompt: Option<String>,
    /// Tokens to continue it by. With 0 there is no sample
    #[arg(long, default_value_t = 32)]
    sample_tokens: usize,
    /// cpu, cuda or metal
    #[arg(long, default_value = "cpu")]
    device: String,
    /// A safetensors file to write the first step's tokens, loss and gradients to
    #[arg(long)]
    first_step: Option<PathBuf>,
    #[command(flatten)]
    lora: LoraArgs,
}

fn tokenise(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
    Ok(tokenizer.encode(text, false).map_err(Error::msg)?.get_ids().into())
}

/// The tokens cut into rows of `length + 1`: each input, shifted by one, is its target.
fn sequences(tokens: &[u32], args: &Args, device: &Device) -> Result<Tensor> {
    let length = usize::from(args.length) + 1;
    let count = tokens.len() / length;
    ensure!(
        count > 0,
        "{} has {} tokens, and one sequence takes {length}; lower --length",
        args.text.display(),
        tokens.len()
    );
    Ok(Tensor::from_slice(&tokens[..count * length], (count, length), device)?)
}

fn freeze(model: &mut Llama, args: &Args) -> Result<()> {
    let blocks = (0..args.freeze_blocks).map(|index| format!("model.layers.{index}"));
    for path in args.freeze.iter().cloned().chain(blocks) {
        model.freeze(&path)?;
    }
    ensure!(!model.trainable_variables().is_empty(), "every parameter is frozen");
    Ok(())
}

fn load_model(folder: &Folder, args: &Args, device: &Device) -> Result<Llama> {
    let config = folder.read_config()?;
    let mut generator = Generator::new(args.seed);
    let init = Init::Normal(NormalOptions::default());
    let build = || Llama::new(&config, init.var_builder(&VarMap::new(), args.dtype, device, &mut generator));
    Ok(build_and_load(folder.path, &LoadOptions::transformers(), build)?.0)
}

fn save(model: &mut Llama, folder: &mut Folder, out: &Path, args: &Args) -> Result<()> {
    if args.lora.saves_adapters() {
        check_finite(model)?;
        return Ok(lora::save(model, out)?);
    }
    if args.lora.merge {
        lora::merge(model)?;
    }
    // An adapter's `modules_to_save` may have untied it.
    folder.config["tie_word_embeddings"] = (!model.has_own_head()).into();
    folder.save_like(model, args.dtype, out)
}

/// From the loss of this rank's share. It waits for a GPU.
fn loss_of_batch(loss: &Tensor, args: &Args, world: &World) -> candle_core::Result<f32> {
    let weight = world.share(args.batch.into()).len() as f64 / f64::from(args.batch);
    let [loss] = world.sum([weight * f64::from(loss.to_dtype(DType::F32)?.to_scalar::<f32>()?)])?;
    Ok(loss as f32)
}

/// Gives the tokens per second between each two showings of the loss.
fn train(model: &mut Llama, sequences: &Tensor, args: &Args, world: &World) -> Result<Vec<f64>> {
    let mut replica = Replica::new(world, model)?;
    let model = &*model;
    let mut optimiser = AdamW::new_lr(model.trainable_variables(), args.lr)?;
    let mut gradients = Accumulator::new(model);
    let mut scaler = common::scaler_for(args.dtype)?;
    let mut generator = Generator::new(args.seed);
    let count = u32::try_from(sequences.dim(0)?)?;
    let mut order = std::iter::repeat_with(|| generator.permutation(count)).flatten();
    let share = world.share(args.batch.into());
    let local = LocalLoss::MeanOf(share.len() as f64);
    let mut take_step = |step| {
        let batch = Tensor::from_iter(order.by_ref().take(args.batch.into()), sequences.device())?;
        let batch = sequences.index_select(&batch, 0)?;
        // Gradients that overflow f16 lower the scale, and the batch is tried again.
        let loss = loop {
            let loss = if share.is_empty() {
                replica.average(local, &mut gradients)?;
                Tensor::zeros((), DType::F32, batch.device())?
            } else {
                let loss = model.loss(&batch.i(share.clone())?, args.recompute)?;
                replica.backward(&scaler.scale(&loss)?, local, &mut gradients)?;
                loss
            };
            if scaler.unscale(&mut gradients)? {
                break loss;
            }
            gradients.zero_grad();
        };
        if let (1, Some(path)) = (step, &args.first_step) {
            let loss = Tensor::new(loss_of_batch(&loss, args, world)?, &Device::Cpu)?;
            let named = [("tokens", &batch.to_dtype(DType::I64)?), ("loss", &loss)];
            world.on_rank_0(|| save_step(path, &named, model, &gradients))?;
        }
        let norm = gradients.clip_norm_on_device(MAX_GRADIENT_NORM)?;
        gradients.step(&mut optimiser)?;
        gradients.zero_grad();
        Ok([loss.detach(), norm])
    };

    let bar = common::progress_bar(world, args.steps, "{bar:24} step {pos}/{len}, {eta} left  {msg}")?;
    bar.tick();
    let mut speeds = Vec::new();
    for first in (1..=args.steps).step_by(args.log_every.get()) {
        let last = args.steps.min(first.saturating_add(args.log_every.get() - 1));
        let start = Instant::now();
        // On a GPU the host waits only to show the loss.
        let [loss, norm] = defer_checks(|| {
            for step in first..last {
                take_step(step)?;
            }
            take_step(last)
        })?;
        let loss = loss_of_batch(&loss, args, world)?;
        let norm = norm.to_dtype(DType::F32)?.to_scalar::<f32>()?;
        let tokens = f64::from(args.batch) * f64::from(args.length) * (last - first + 1) as f64;
        let speed = tokens / start.elapsed().as_secs_f64();
        speeds.push(speed);

        bar.set_position(last as u64);
        bar.set_message(format!("loss {loss:.4}, {speed:.0} tokens/s"));
        let line = format!("step {last}: loss {loss:.4}, gradient norm {norm:.3}, {speed:.0} tokens/s");
        bar.suspend(|| report(world, line));
    }
    bar.finish_and_clear();
    Ok(speeds)
}

fn finetune(args: &Args, world: &World) -> Result<()> {
    let device = common::device_for_rank(&args.device, world.local_rank()).context("--device")?;
    let mut folder = Folder::open(&args.model, "llama")?;
    let tokens = tokenise(&folder.tokenizer, &read_text(&args.text)?)?;
    let sequences = sequences(&tokens, args, &device)?;
    let prompt = match &args.prompt {
        Some(prompt) => tokenise(&folder.tokenizer, prompt)?,
        None => tokens.into_iter().take(TOKENS_IN_THE_DEFAULT_PROMPT).collect(),
    };
    ensure!(!prompt.is_empty(), "the prompt is empty");
    let default_out = if args.lora.saves_adapters() { "out/adapter" } else { "out/finetuned" };
    let out = args.out.as_deref().unwrap_or(Path::new(default_out));
    args.lora.check_output(out)?;
    world.on_rank_0(|| std::fs::create_dir_all(out).with_context(|| out.display().to_string()))?;

    let mut model = load_model(&folder, args, &device)?;
    args.lora.apply(&mut model, &args.model, args.seed)?;
    freeze(&mut model, args)?;
    let show_sample = |when: &str, model: &Llama, folder: &Folder| -> Result<()> {
        if args.sample_tokens > 0 && world.rank() == 0 {
            let text = folder.tokenizer.decode(&model.inference_copy()?.generate(&prompt, args.sample_tokens)?, false);
            println!("{when}: {:?}", text.map_err(Error::msg)?);
        }
        Ok(())
    };

    show_sample("before", &model, &folder)?;
    let trainable: usize = model.trainable_variables().iter().map(|variable| variable.elem_count()).sum();
    let all = model.parameter_count();
    report(world, format!("training {trainable} of {all} parameters on {} sequences", sequences.dim(0)?));
    let mut speeds = train(&mut model, &sequences, args, world)?;
    world.on_rank_0(|| save(&mut model, &mut folder, out, args))?;
    report(world, format!("saved in {}", out.display()));
    show_sample("after", &model, &folder)?;

    speeds.sort_by(f64::total_cmp);
    if let Some(median) = speeds.get(speeds.len() / 2) {
        report(world, format!("{median:.1} tokens per second"));
    }
    Ok(())
}

fn main() -> Result<()> {
    let args = Args::parse();
    parallel::run(|world| finetune(&args, world))
}
