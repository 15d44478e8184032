//! Trains a classifier, saves it, reloads it, and prints its accuracy on held-out data.
//!
//! Built with `--features mpi` or `nccl`, it also runs under `mpirun`.

mod batches;
#[path = "../common/mod.rs"]
mod common;
mod recipe;

use std::collections::BTreeMap;
use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, IndexOp, ModuleT, Tensor};
use candle_layers::loss::cross_entropy;
use candle_layers::optim::{Accumulator, Run};
use candle_layers::parallel::{self, LocalLoss, Replica, World};
use candle_layers::{Generator, Layer, ModelConfig, Sequential, checkpoint, defer_checks};
use clap::Parser;
use common::data::Dataset;
use common::plot::{self, Panel};
use common::report;
use recipe::Recipe;
use serde::{Deserialize, Serialize};

const WEIGHTS: &str = "model.safetensors";
const CONFIG: &str = "config.json";
const CURVE: &str = "loss.svg";
const PROGRESS_KEY: &str = "progress";

/// Trains a classifier on the UCI handwritten digits, or on your own data.
#[derive(Parser)]
struct Args {
    /// The model's config [default: models/digits/config.json]
    #[arg(long)]
    config: Option<PathBuf>,
    /// A JSON file with an "optimiser" and a "schedule", whose steps are epochs. See models/digits/recipe.json
    #[arg(long, conflicts_with = "lr")]
    recipe: Option<PathBuf>,
    /// A safetensors file with samples of shape (N, ...) and N class indices [default: the digits]
    #[arg(long)]
    data: Option<PathBuf>,
    /// cpu, cuda or metal
    #[arg(long, default_value = "cpu")]
    device: String,
    /// f32, bf16, f16 or f64 [default: f32]
    #[arg(long, value_parser = common::parse_dtype)]
    dtype: Option<DType>,
    /// The seed of the weights, the shuffling, RReLU and Dropout
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Without a recipe, AdamW's rate in the first epoch. It falls by 7% each epoch, to a hundredth
    #[arg(long, default_value_t = 3e-3)]
    lr: f64,
    /// Samples in a step, on all ranks together
    #[arg(long, default_value = "32")]
    batch_size: NonZeroUsize,
    /// The number of epochs, counting those before a resume
    #[arg(long, default_value_t = 40)]
    epochs: usize,
    /// The folder for the config, the weights, the optimiser's state and the loss curve. Once a new run has finished
    /// an epoch, it moves the one that is there to the subfolder `previous`
    #[arg(long, visible_alias = "output", default_value = "out/digits")]
    out: PathBuf,
    /// Go on from the run in the output folder. Give the same data, seed, learning rate and batch size
    #[arg(long)]
    resume: bool,
}

/// What this example keeps in the run's metadata.
#[derive(Serialize, Deserialize)]
struct Progress {
    /// The flags and the data that the run began with.
    setup: String,
    /// The training loss and the held-out loss of each finished epoch.
    losses: Vec<[f32; 2]>,
    /// Only a folder of format 1 has it here.
    #[serde(skip_serializing)]
    generator: Option<Generator>,
}

struct Split {
    learnt: Dataset,
    held_out: Dataset,
}

struct Training {
    model: Sequential,
    run: Run,
    progress: Progress,
    /// Whether the output folder holds this run.
    has_saved: bool,
}

impl Training {
    fn start(args: &Args, device: &Device, setup: String) -> Result<Self> {
        let recipe = args.recipe.as_deref().map_or_else(|| Recipe::with_rate(args.lr), Recipe::read)?;
        let path = args.config.clone().unwrap_or_else(|| common::digits(CONFIG));
        let dtype = args.dtype.unwrap_or(DType::F32);
        let mut generator = Generator::new(args.seed);
        let mut model = ModelConfig::from_file(&path)?
            .build(DType::F32, device, &mut generator)
            .with_context(|| path.display().to_string())?;
        model.to_dtype(dtype)?;
        let mut run = Run::new(recipe.optimiser.build(&model)?, recipe.schedule, generator);
        run.scaler = common::scaler_for(dtype)?;
        Ok(Self { model, run, progress: Progress { setup, losses: Vec::new(), generator: None }, has_saved: false })
    }

    fn resume(args: &Args, device: &Device, setup: String) -> Result<Self> {
        let weights = args.out.join(WEIGHTS);
        let mut model = Sequential::open(&weights, device).context("no run can be resumed")?;
        let metadata = checkpoint::metadata(&weights)?;
        let mut progress: Progress =
            serde_json::from_str(metadata.get(PROGRESS_KEY).context("this example did not save that model")?)?;
        ensure!(progress.setup == setup, "the run began with {}, but this command gives {setup}", progress.setup);
        let run = match progress.generator.take() {
            Some(generator) => resume_format_1(&model, generator, progress.losses.len(), args)?,
            None => Run::resume(&mut model, &args.out)?,
        };

        let folder = args.out.display();
        if let Some(path) = &args.config {
            let same = ModelConfig::describing(&model) == Some(ModelConfig::from_file(path)?);
            ensure!(same, "{} is not the config of the run in {folder}", path.display());
        }
        if let Some(path) = &args.recipe {
            ensure!(
                Recipe::read(path)? == Recipe::of(&run),
                "{} is not the recipe of the run in {folder}",
                path.display()
            );
        }
        let training = Self { model, run, progress, has_saved: true };
        let dtype = training.dtype();
        ensure!(args.dtype.is_none_or(|given| given == dtype), "the run in {folder} is in {}", dtype.as_str());
        Ok(training)
    }

    fn dtype(&self) -> DType {
        self.model.parameters()[0].dtype()
    }

    /// Gives the folder that an earlier run was moved to, if there was one.
    fn save(&mut self, folder: &Path) -> Result<Option<PathBuf>> {
        self.run.metadata.insert(PROGRESS_KEY.into(), serde_json::to_string(&self.progress)?);
        self.run.files = self.config_files(folder)?;
        let earlier = self.run.save(&self.model, folder)?;
        self.has_saved = true;
        if let Some(earlier) = &earlier
            && folder.join(CURVE).exists()
        {
            fs::rename(folder.join(CURVE), earlier.join(CURVE))?;
        }
        Ok(earlier)
    }

    /// The model's config. A file of that name that is the user's own stays, under a new name if it says something
    /// else.
    fn config_files(&self, folder: &Path) -> Result<BTreeMap<String, Vec<u8>>> {
        let config = ModelConfig::describing(&self.model);
        let mut files = BTreeMap::from([(CONFIG.into(), (serde_json::to_string_pretty(&config)? + "\n").into_bytes())]);
        let path = folder.join(CONFIG);
        let Ok(present) = checkpoint::read_bytes(&path) else { return Ok(files) };
        let goes_with_earlier_run = !self.has_saved && Run::exists(folder);
        if ModelConfig::from_file(&path).ok() == config {
            files.insert(CONFIG.into(), present);
        } else if !goes_with_earlier_run {
            let mut names = (1..).map(|number| format!("previous-config-{number}.json"));
            files.insert(names.find(|name| !folder.join(name).exists()).context("no name is free")?, present);
        }
        Ok(files)
    }

    /// Gives the loss of this rank's `share` of a batch, if it has one.
    fn step(&mut self, replica: &mut Replica, share: Option<Dataset>) -> candle_core::Result<Option<Tensor>> {
        let Run { optimiser, scaler, .. } = &mut self.run;
        let mut gradients = Accumulator::new(&self.model);
        let loss = if let Some(share) = share {
            let loss = cross_entropy(&self.model.forward_t(&share.inputs, true)?, &share.labels)?;
            replica.backward(&scaler.scale(&loss)?, LocalLoss::MeanOf(share.count() as f64), &mut gradients)?;
            Some(loss.detach().to_dtype(DType::F32)?)
        } else {
            replica.average(LocalLoss::MeanOf(0.0), &mut gradients)?;
            None
        };
        if scaler.unscale(&mut gradients)? {
            gradients.step(optimiser)?;
        }
        Ok(loss)
    }

    /// Gives the sum of this rank's losses.
    fn learn(&mut self, args: &Args, world: &World, replica: &mut Replica, data: &Dataset) -> Result<f32> {
        let order = data.shuffled_indices(&mut self.run.generator)?;
        // On a GPU the host waits only when the epoch ends, so the sum of the losses stays there too.
        let total = defer_checks(|| {
            let mut total = Tensor::zeros((), DType::F32, order.device())?;
            for places in batches::shares(data.count(), args.batch_size.get(), world) {
                let size = places.len();
                let share = (size > 0).then(|| data.select(&order.i(places)?)).transpose()?;
                if let Some(loss) = self.step(replica, share)? {
                    total = (total + loss * size as f64)?;
                }
            }
            Ok(total)
        })?;
        Ok(total.to_scalar()?)
    }

    /// Gives the mean training loss and the held-out loss.
    fn epoch(&mut self, args: &Args, world: &World, replica: &mut Replica, data: &Split) -> Result<[f32; 2]> {
        let [total] = world.sum([self.learn(args, world, replica, &data.learnt)?.into()])?;
        let losses = [total as f32 / data.learnt.count() as f32, self.loss(&data.held_out)?];
        ensure!(losses.iter().all(|loss| loss.is_finite()), "the training and held-out losses are {losses:?}");
        self.progress.losses.push(losses);
        self.run.schedule.observe(losses[1].into());
        self.run.advance();
        Ok(losses)
    }

    fn loss(&self, data: &Dataset) -> Result<f32> {
        let logits = self.model.inference_copy()?.forward(&data.inputs)?.to_dtype(DType::F32)?;
        Ok(cross_entropy(&logits, &data.labels)?.to_scalar()?)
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

/// Such a folder has the model, and AdamW's state by the number of its epochs.
fn resume_format_1(model: &Sequential, generator: Generator, epochs: usize, args: &Args) -> Result<Run> {
    let Recipe { optimiser: config, schedule } = Recipe::with_rate(args.lr)?;
    let mut saved = config.build(model)?;
    saved.load(model, args.out.join(format!("optimiser/epoch-{epochs}.safetensors")))?;
    // The file has the last epoch's rate, and the schedule needs the first's.
    let mut run = Run::new(config.rebuild(model, &saved)?, schedule, generator);
    run.scaler = common::scaler_for(DType::F32)?;
    (0..epochs).for_each(|_| run.advance());
    Ok(run)
}

fn train(args: &Args, world: &World) -> Result<()> {
    let device = common::device_for_rank(&args.device, world.local_rank()).context("--device")?;
    let mut data = Dataset::read(&args.data.clone().unwrap_or_else(|| common::digits("data.safetensors")), &device)?;
    let Args { seed, lr, batch_size, .. } = args;
    let setup = format!("--seed {seed} --lr {lr} --batch-size {batch_size} on {}", data.fingerprint()?);
    let begin = if args.resume { Training::resume } else { Training::start };
    let mut training = begin(args, &device, setup)?;
    let mut replica = Replica::new(world, &mut training.model)?;
    data.inputs = data.inputs.to_dtype(training.dtype())?;
    training.loss(&data).context("the model does not fit the data, whose samples are flattened")?;
    let (learnt, held_out) = data.split()?;
    report(world, &training.model);
    report(world, format!("{} samples to train on, {} held out", learnt.count(), held_out.count()));
    let data = Split { learnt, held_out };

    let folder = args.out.display();
    world.on_rank_0(|| fs::create_dir_all(&args.out).with_context(|| format!("{folder} can't be a folder")))?;
    let bar = common::progress_bar(world, args.epochs, "{bar:40} epoch {pos}/{len}  {msg}")?;
    let bar = bar.with_position(training.run.step as u64);
    let save = |training: &mut Training| -> Result<()> {
        if let Some(earlier) = world.on_rank_0(|| training.save(&args.out))?.flatten() {
            bar.suspend(|| println!("moved the earlier run to {}", earlier.display()));
        }
        Ok(())
    };
    if training.run.step >= args.epochs {
        bar.suspend(|| report(world, "no epoch is left to train; for more, raise --epochs"));
        save(&mut training)?;
    }
    for epoch in training.run.step + 1..=args.epochs {
        let losses =
            training.epoch(args, world, &mut replica, &data).with_context(|| format!("epoch {epoch} failed"))?;
        save(&mut training)?;
        bar.set_message(format!("loss {:.4}, held out {:.4}", losses[0], losses[1]));
        bar.inc(1);
    }
    bar.finish();

    if world.rank() == 0 {
        training.plot(&args.out.join(CURVE))?;
        println!("saved {CONFIG}, {WEIGHTS} and {CURVE} in {folder}");
        let reloaded = Sequential::open(args.out.join(WEIGHTS), &device)?;
        println!("accuracy {:.1}%", data.held_out.accuracy(&reloaded.inference_copy()?)?);
    }
    Ok(())
}

fn main() -> Result<()> {
    let args = Args::parse();
    parallel::run(|world| train(&args, world))
}
