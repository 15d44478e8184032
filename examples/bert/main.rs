//! BERT from this crate's layers: the similarity of sentences, and a classifier that `transformers` loads.
//!
//! ```sh
//! hf download sentence-transformers/all-MiniLM-L6-v2 --include '*.json' --include model.safetensors --local-dir out/minilm
//! cargo run --release --example bert -- out/minilm similarity "A cat sleeps." "A kitten naps." "Rates rose."
//! cargo run --release --example bert -- out/minilm finetune examples/bert/requests.tsv
//! cargo run --release --example bert -- out/classifier classify "I was charged twice."
//! ```
//!
//! The lines of `requests.tsv` are model-written and model-labelled. They are for trying the example, not for
//! measuring.

#[path = "../common/mod.rs"]
mod common;
mod finetune;
mod folder;
mod model;
mod samples;
mod text;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};
use candle_layers::{Generator, Init, Layer, LoadOptions, NormalOptions, SaveOptions, SoftmaxOptions};
use candle_layers::{build_and_load, checkpoint, softmax};
use candle_nn::{VarBuilder, VarMap};
use clap::{Parser, Subcommand};
use folder::Folder;
use model::{Bert, Classifier, Config};
use text::Encoder;

/// Runs a BERT model, such as sentence-transformers/all-MiniLM-L6-v2.
#[derive(Parser)]
struct Args {
    /// The model's downloaded folder
    model: PathBuf,
    /// Longer texts are cut to this many tokens, or to the model's limit
    #[arg(long, global = true, default_value_t = 256)]
    max_length: usize,
    /// cpu, cuda or metal
    #[arg(long, global = true, default_value = "cpu", value_parser = common::parse_device)]
    device: Device,
    #[command(subcommand)]
    task: Task,
}

#[derive(Subcommand)]
enum Task {
    /// Prints the cosine similarity of each pair of sentences
    Similarity {
        #[arg(required = true, num_args = 2..)]
        sentences: Vec<String>,
        /// A safetensors file to write the sentences' "embeddings" to
        #[arg(long)]
        embeddings: Option<PathBuf>,
    },
    /// Trains a classifier on labelled lines
    Finetune(finetune::Args),
    /// Prints the label that a trained classifier gives each sentence
    Classify {
        #[arg(required = true)]
        sentences: Vec<String>,
    },
}

/// Loads strictly, for inference.
fn open<L: Layer + Clone>(args: &Args, new: impl FnOnce(VarBuilder) -> candle_core::Result<L>) -> Result<L> {
    let mut generator = Generator::new(0);
    let init = Init::Normal(NormalOptions::default());
    let build = || new(init.var_builder(&VarMap::new(), DType::F32, &args.device, &mut generator));
    let (model, report) = build_and_load(&args.model, &LoadOptions::transformers(), build)?;
    println!("{report}");
    Ok(model.inference_copy()?)
}

fn main() -> Result<()> {
    let args = Args::parse();
    let folder = Folder::open(&args.model, "bert")?;
    let config: Config = folder.read_config()?;
    let encoder = Encoder::new(&folder.tokenizer, args.max_length.min(config.max_position_embeddings), &args.device)?;
    let encode = |sentences: &[String]| encoder.batch(sentences.iter().map(String::as_str).collect());

    match &args.task {
        Task::Finetune(options) => finetune::run(folder, &encoder, &args.device, options)?,
        Task::Similarity { sentences, embeddings } => {
            let vectors = open(&args, |builder| Bert::new(&config, builder))?.embed(&encode(sentences)?)?;
            let similarities = vectors.matmul(&vectors.t()?)?.to_vec2::<f32>()?;
            for (row, first) in sentences.iter().enumerate() {
                for (column, second) in sentences.iter().enumerate().skip(row + 1) {
                    println!("{:6.3}  {first:?}  {second:?}", similarities[row][column]);
                }
            }
            if let Some(path) = embeddings {
                checkpoint::save(&[("embeddings".into(), vectors)], path, &SaveOptions::default())?;
            }
        }
        Task::Classify { sentences } => {
            let labels = folder.config["id2label"].as_object();
            let labels = labels.context("config.json has no id2label; give a folder that `finetune` saved")?;
            ensure!(labels.len() > 1, "config.json has fewer than two labels, so the model is no classifier");
            let model = open(&args, |builder| Classifier::new(&config, labels.len(), builder))?;
            let chances = softmax(&model.forward(&encode(sentences)?, 0)?, SoftmaxOptions::default().dim(1))?;
            for (sentence, chances) in sentences.iter().zip(chances.to_vec2::<f32>()?) {
                let best = chances.iter().enumerate().max_by(|a, b| a.1.total_cmp(b.1));
                let (class, chance) = best.context("config.json's id2label is empty")?;
                let label = labels.get(&class.to_string()).and_then(|label| label.as_str());
                println!(
                    "{} ({:.0}%)  {sentence:?}",
                    label.context("config.json's id2label lacks a label")?,
                    100.0 * chance
                );
            }
        }
    }
    Ok(())
}
