//! Trains a classifier of sentences.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result};
use candle_core::{D, DType, Device, Tensor};
use candle_layers::optim::{Accumulator, AdamWOptions, OptimizerConfig};
use candle_layers::{Generator, Init, Layer, LoadOptions, NormalOptions, autograd, build_and_load, loss};
use candle_nn::VarMap;
use serde_json::{Value, json};

use crate::common::seed_dropouts;
use crate::folder::{Folder, save_step};
use crate::model::{Batch, Classifier, Config};
use crate::samples::{Sample, read_labelled};
use crate::text::Encoder;

const MAX_GRADIENT_NORM: f64 = 1.0;
/// One line in so many is held out.
const HELD_OUT: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    /// Lines of a label, a tab and a text, such as examples/bert/requests.tsv. A fifth of them is held out
    lines: PathBuf,
    /// The folder to save the classifier in. A model that is there is replaced
    #[arg(long, default_value = "out/classifier")]
    out: PathBuf,
    /// Passes over the lines
    #[arg(long, default_value_t = 8)]
    epochs: usize,
    /// Lines in a step
    #[arg(long, default_value = "8")]
    batch: NonZeroUsize,
    /// The learning rate
    #[arg(long, default_value_t = 1e-4)]
    lr: f64,
    /// The chance of every dropout [default: the config's]
    #[arg(long)]
    dropout: Option<f64>,
    /// The seed of the new head, the order of the lines and the dropout
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// A safetensors file to write the first step's inputs, head, loss and gradients to
    #[arg(long)]
    first_step: Option<PathBuf>,
}

fn load(
    folder: &Folder,
    classes: usize,
    args: &Args,
    device: &Device,
    generator: &mut Generator,
) -> Result<Classifier> {
    let mut config: Config = folder.read_config()?;
    if let Some(chance) = args.dropout {
        config.set_dropout(chance);
    }
    let init = Init::Normal(NormalOptions::default().std(config.initializer_range));
    let build = || Classifier::new(&config, classes, init.var_builder(&VarMap::new(), DType::F32, device, generator));
    // A head that is in the file was trained for other labels.
    let options =
        LoadOptions::transformers().ignore("classifier").allow_missing("classifier").allow_missing("bert.pooler");
    let (mut model, report) = build_and_load(folder.path, &options, build)?;
    println!("{report}");
    seed_dropouts(&mut model, generator)?;
    Ok(model)
}

fn encode(encoder: &Encoder, samples: &[&Sample]) -> Result<(Batch, Tensor)> {
    let batch = encoder.batch(samples.iter().map(|sample| sample.text.as_str()).collect())?;
    let classes = Tensor::from_iter(samples.iter().map(|sample| sample.class), batch.ids.device())?;
    Ok((batch, classes))
}

fn count_right(model: &Classifier, encoder: &Encoder, samples: &[&Sample], args: &Args) -> Result<u32> {
    let model = model.inference_copy()?;
    let mut right = 0;
    for samples in samples.chunks(args.batch.get()) {
        let (batch, classes) = encode(encoder, samples)?;
        let guesses = model.forward(&batch, 0)?.argmax(D::Minus1)?;
        right += guesses.eq(&classes)?.to_dtype(DType::U32)?.sum_all()?.to_scalar::<u32>()?;
    }
    Ok(right)
}

fn shuffled<'a, T>(items: &'a [T], generator: &mut Generator) -> Result<Vec<&'a T>> {
    Ok(generator.permutation(items.len().try_into()?).into_iter().map(|index| &items[index as usize]).collect())
}

pub fn run(mut folder: Folder, encoder: &Encoder, device: &Device, args: &Args) -> Result<()> {
    let (labels, samples) = read_labelled(&args.lines)?;
    std::fs::create_dir_all(&args.out).with_context(|| args.out.display().to_string())?;
    let mut generator = Generator::new(args.seed);
    let samples = shuffled(&samples, &mut generator)?;
    let (held_out, training) = samples.split_at(samples.len() / HELD_OUT);

    let model = load(&folder, labels.len(), args, device, &mut generator)?;
    let mut optimiser = OptimizerConfig::new(AdamWOptions::default().lr(args.lr)).build(&model)?;
    let mut gradients = Accumulator::new(&model);
    let mut step = 0;
    for epoch in 1..=args.epochs {
        let mut total_loss = 0.0;
        let order = Vec::from_iter(shuffled(training, &mut generator)?.into_iter().copied());
        for samples in order.chunks(args.batch.get()) {
            let (batch, classes) = encode(encoder, samples)?;
            let loss = loss::cross_entropy(&model.forward(&batch, args.seed << 32 | step)?, &classes)?;
            gradients.add(&autograd::backward(&loss)?)?;
            if let (0, Some(path)) = (step, &args.first_step) {
                let head = model.head().weight();
                let named = [
                    ("ids", &batch.ids),
                    ("mask", &batch.mask),
                    ("classes", &classes),
                    ("head", head),
                    ("loss", &loss),
                ];
                save_step(path, &named, &model, &gradients)?;
            }
            gradients.clip_norm(MAX_GRADIENT_NORM)?;
            gradients.step(&mut optimiser)?;
            gradients.zero_grad();
            total_loss += f64::from(loss.to_scalar::<f32>()?) * samples.len() as f64;
            step += 1;
        }
        let right = count_right(&model, encoder, held_out, args)?;
        let loss = total_loss / training.len() as f64;
        println!("epoch {epoch}: loss {loss:.4}, {right} of {} held-out lines right", held_out.len());
    }

    let numbered = || labels.iter().enumerate();
    folder.config["architectures"] = json!(["BertForSequenceClassification"]);
    folder.config["id2label"] = Value::Object(numbered().map(|(id, label)| (id.to_string(), json!(label))).collect());
    folder.config["label2id"] = Value::Object(numbered().map(|(id, label)| (label.clone(), json!(id))).collect());
    folder.save_like(&model, &args.out)?;
    println!("saved in {}", args.out.display());
    Ok(())
}
