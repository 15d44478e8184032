//! Trains a classifier, saves it, reloads it, and prints its accuracy on held-out data.

mod common;

use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, ModuleT, Tensor};
use candle_layers::loss::cross_entropy;
use candle_layers::optim::{AdamW, Optimizer};
use candle_layers::{Generator, Layer, ModelConfig, SaveOptions, Sequential, checkpoint, defer_checks};
use clap::Parser;
use common::data::Dataset;
use common::plot::{self, Panel};
use indicatif::{ProgressBar, ProgressStyle};
use serde::{Deserialize, Serialize};

const WEIGHTS: &str = "model.safetensors";
const PROGRESS_KEY: &str = "progress";

/// Trains a classifier on the UCI handwritten digits, or on your own data.
#[derive(Parser)]
struct Args {
    /// The model's config [default: models/digits/config.json]
    #[arg(long)]
    config: Option<PathBuf>,
    /// A safetensors file with samples of shape (N, ...) and N class indices [default: the digits]
    #[arg(long)]
    data: Option<PathBuf>,
    /// cpu, cuda or metal
    #[arg(long, default_value = "cpu", value_parser = common::parse_device)]
    device: Device,
    /// The seed of the weights, the shuffling, RReLU and Dropout
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The first epoch's learning rate. It falls by 7% each epoch, to a hundredth
    #[arg(long, default_value_t = 3e-3)]
    lr: f64,
    /// Samples in a step
    #[arg(long, default_value = "32")]
    batch_size: NonZeroUsize,
    /// The number of epochs, counting those before a resume
    #[arg(long, default_value_t = 40)]
    epochs: usize,
    /// The folder for the config, the weights, the optimiser's state and the loss curve. A new run moves the one
    /// that is there to its subfolder `previous`
    #[arg(long, visible_alias = "output", default_value = "out/digits")]
    out: PathBuf,
    /// Go on from the run in the output folder. Give the same data, seed, learning rate and batch size
    #[arg(long)]
    resume: bool,
}

/// What a run needs to go on, besides the model and the optimiser. It is saved in the model's metadata.
#[derive(Serialize, Deserialize)]
struct Progress {
    /// The flags and the data that the run began with.
    setup: String,
    generator: Generator,
    /// The training loss and the held-out loss of each finished epoch.
    losses: Vec<[f32; 2]>,
}

struct Run {
    model: Sequential,
    optimiser: AdamW,
    progress: Progress,
}

fn optimiser_path(folder: &Path, epochs: usize) -> PathBuf {
    folder.join(format!("optimiser/epoch-{epochs}.safetensors"))
}

/// Each one's start and size. A lone last sample joins the batch before it, since BatchNorm can't train on one.
fn batches(count: usize, size: usize) -> impl Iterator<Item = (usize, usize)> {
    let starts_end = if count % size == 1 { count - 1 } else { count };
    let starts = (0..starts_end).step_by(size);
    starts.map(move |start| (start, if starts_end - start <= size { count - start } else { size }))
}

impl Run {
    fn start(args: &Args, setup: String) -> Result<Self> {
        let path = args.config.clone().unwrap_or_else(|| common::digits("config.json"));
        let mut generator = Generator::new(args.seed);
        let model = ModelConfig::from_file(&path)?.build(DType::F32, &args.device, &mut generator);
        let model = model.with_context(|| path.display().to_string())?;
        let optimiser = AdamW::new_lr(model.trainable_variables(), args.lr)?;
        Ok(Self { model, optimiser, progress: Progress { setup, generator, losses: Vec::new() } })
    }

    fn resume(args: &Args, setup: String) -> Result<Self> {
        let weights = args.out.join(WEIGHTS);
        let model = Sequential::open(&weights, &args.device).context("there is no run to resume")?;
        if let Some(path) = &args.config {
            let same = ModelConfig::describing(&model) == Some(ModelConfig::from_file(path)?);
            ensure!(same, "{} is not the config of the run in {}", path.display(), args.out.display());
        }
        let metadata = checkpoint::metadata(&weights)?;
        let progress: Progress =
            serde_json::from_str(metadata.get(PROGRESS_KEY).context("this example did not save that model")?)?;
        ensure!(progress.setup == setup, "the run began with {}, but this command gives {setup}", progress.setup);
        let mut optimiser = AdamW::new_lr(model.trainable_variables(), 0.0)?;
        optimiser.load(&model, optimiser_path(&args.out, progress.losses.len()))?;
        Ok(Self { model, optimiser, progress })
    }

    /// The old optimiser state goes only once the model has moved on, so a kill at any moment leaves a pair that fits.
    fn save(&self, folder: &Path) -> Result<()> {
        let state = optimiser_path(folder, self.progress.losses.len());
        self.optimiser.save(&self.model, &state)?;
        let options = SaveOptions::default().metadata(PROGRESS_KEY, serde_json::to_string(&self.progress)?);
        self.model.save_with(&folder.join(WEIGHTS), &options)?;
        if let Some(previous) = self.progress.losses.len().checked_sub(1) {
            fs::remove_file(optimiser_path(folder, previous))?;
        }
        Ok(())
    }

    fn epoch(&mut self, args: &Args, training: &Dataset, held_out: &Dataset) -> Result<[f32; 2]> {
        // The rate depends on the epoch alone, so a resumed run may be longer than was first planned.
        self.optimiser.set_learning_rate(args.lr * 0.93f64.powf(self.progress.losses.len() as f64).max(0.01));
        let order = training.shuffled_indices(&mut self.progress.generator)?;
        // On a GPU the host waits only when the epoch ends, so the sum of the losses stays there too.
        let total = defer_checks(|| {
            let mut total = Tensor::zeros((), DType::F32, &args.device)?;
            for (start, size) in batches(training.count(), args.batch_size.get()) {
                let batch = training.select(&order.narrow(0, start, size)?)?;
                let loss = cross_entropy(&self.model.forward_t(&batch.inputs, true)?, &batch.labels)?;
                self.optimiser.backward_step(&loss)?;
                total = (total + loss.detach() * size as f64)?;
            }
            Ok(total)
        })?;
        let losses = [total.to_scalar::<f32>()? / training.count() as f32, self.loss(held_out)?];
        ensure!(
            losses.iter().all(|loss| loss.is_finite()),
            "the loss is {} in epoch {}",
            losses[0],
            self.progress.losses.len() + 1
        );
        self.progress.losses.push(losses);
        Ok(losses)
    }

    fn loss(&self, data: &Dataset) -> Result<f32> {
        Ok(cross_entropy(&self.model.inference_copy()?.forward(&data.inputs)?, &data.labels)?.to_scalar()?)
    }

    fn plot(&self, path: &Path) -> Result<()> {
        let line = |(column, name): (usize, &str)| {
            let points =
                self.progress.losses.iter().zip(1..).map(|(losses, epoch)| (f64::from(epoch), losses[column].into()));
            (name.to_owned(), points.collect())
        };
        let lines = ["training", "held out"].into_iter().enumerate().map(line).collect();
        plot::draw(path, &[Panel { title: "Loss".into(), axes: ["epoch", "cross-entropy"], lines }], 1, (720, 420))
    }
}

/// Makes room for a new run, so that forgetting `--resume` loses nothing.
fn set_aside(folder: &Path) -> std::io::Result<()> {
    let previous = folder.join("previous");
    for name in [WEIGHTS, "config.json", "loss.svg", "optimiser"].into_iter().filter(|name| folder.join(name).exists())
    {
        fs::create_dir_all(&previous)?;
        if previous.join(name).is_dir() {
            fs::remove_dir_all(previous.join(name))?;
        }
        fs::rename(folder.join(name), previous.join(name))?;
    }
    fs::create_dir_all(folder.join("optimiser"))
}

fn main() -> Result<()> {
    let args = Args::parse();
    let data = Dataset::read(&args.data.clone().unwrap_or_else(|| common::digits("data.safetensors")), &args.device)?;
    let (training, held_out) = data.split()?;
    let Args { seed, lr, batch_size, .. } = args;
    let setup = format!("--seed {seed} --lr {lr} --batch-size {batch_size} on {}", data.fingerprint()?);
    let mut run = if args.resume { Run::resume(&args, setup)? } else { Run::start(&args, setup)? };
    // Before anything in the output folder is replaced.
    run.loss(&data).context("the model does not fit the data, whose samples are flattened")?;
    println!("{}\n{} samples to train on, {} held out", run.model, training.count(), held_out.count());

    if !args.resume {
        set_aside(&args.out).with_context(|| args.out.display().to_string())?;
        fs::write(
            args.out.join("config.json"),
            serde_json::to_string_pretty(&ModelConfig::describing(&run.model))? + "\n",
        )?;
        run.save(&args.out)?;
    }
    let style = ProgressStyle::with_template("{bar:40} epoch {pos}/{len}  {msg}")?;
    let bar = ProgressBar::new(args.epochs as u64).with_style(style).with_position(run.progress.losses.len() as u64);
    while run.progress.losses.len() < args.epochs {
        let [training_loss, held_out_loss] = run.epoch(&args, &training, &held_out)?;
        run.save(&args.out)?;
        bar.set_message(format!("loss {training_loss:.4}, held out {held_out_loss:.4}"));
        bar.inc(1);
    }
    bar.finish();
    run.plot(&args.out.join("loss.svg"))?;
    println!("saved config.json, {WEIGHTS} and loss.svg in {}", args.out.display());

    let reloaded = Sequential::open(args.out.join(WEIGHTS), &args.device)?;
    println!("accuracy {:.1}%", held_out.accuracy(&reloaded.inference_copy()?)?);
    Ok(())
}
