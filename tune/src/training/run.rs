//! The training loop, with its reports and its saves.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use candle_core::DType;
use candle_layers::optim::{Accumulator, Optimizer, Run};
use candle_layers::parallel::{Replica, World};

use super::dump;
use super::interrupt::Interrupt;
use super::metrics::{Metric, Metrics};
use super::plot;
use super::recipe::Recipe;
use super::step::{Observer, Stepper, target_count};
use crate::console::Console;
use crate::data::{Dataset, PassSize};
use crate::evaluation::Evaluation;
use crate::flags::count;
use crate::model::LanguageModel;
use crate::output::{METRICS, PLOT, RUN};
use crate::pretrained::Pretrained;

/// The run's note of how much of the metrics file belongs to its steps.
const METRICS_BYTES: &str = "metrics_bytes";

#[derive(clap::Args)]
#[command(next_help_heading = "Reports")]
pub struct Reports {
    /// Print the mean loss once in this many steps
    #[arg(long, default_value_t = 10, value_parser = count(1 << 30), value_name = "STEPS")]
    log_every: usize,
    /// Validate once in this many steps, as well as first and last
    #[arg(long, default_value_t = 100, value_parser = count(1 << 30), value_name = "STEPS")]
    eval_every: usize,
    /// Save once in this many steps, as well as at the end and on Ctrl-C
    #[arg(long, default_value_t = 100, value_parser = count(1 << 30), value_name = "STEPS")]
    save_every: usize,
    /// A safetensors file to write the first step's tokens, loss and gradients to
    #[arg(long, value_name = "FILE")]
    first_step: Option<PathBuf>,
}

impl Reports {
    pub fn check(&self) -> Result<()> {
        self.first_step.as_deref().map_or(Ok(()), dump::check)
    }
}

/// How far a run has got.
pub enum Progress {
    Finished,
    InterruptedAfter(usize),
}

/// All that a run needs beside its model and its state.
pub struct Training<'a> {
    pub base: &'a Pretrained,
    pub data: &'a Dataset,
    pub validation: Option<&'a Dataset>,
    pub recipe: &'a Recipe,
    pub pass: PassSize,
    pub recompute: bool,
    pub reports: &'a Reports,
    /// Of a whole model.
    pub save_dtype: DType,
    /// Rank 0 must have locked it.
    pub out: &'a Path,
    pub world: &'a World,
    pub console: &'a Console,
}

/// Sums over some steps.
#[derive(Default)]
struct Tally {
    loss: f64,
    targets: usize,
    tokens: usize,
    time: Duration,
}

impl Tally {
    fn add(&mut self, other: &Self) {
        self.loss += other.loss;
        self.targets += other.targets;
        self.tokens += other.tokens;
        self.time += other.time;
    }

    fn speed(&self) -> String {
        format!("{:.0} tokens/s", self.tokens as f64 / self.time.as_secs_f64())
    }

    fn summary(&self) -> String {
        format!("loss {:.4}, {}", self.loss / self.targets as f64, self.speed())
    }
}

impl Training<'_> {
    /// Takes the steps that `run` has left, and saves.
    pub fn run(&self, model: &mut LanguageModel, mut run: Run) -> Result<Progress> {
        let Self { recipe, pass, recompute, reports, world, console, .. } = *self;
        let replica = Replica::new(world, model)?;
        let model = &*model;
        let mut stepper = Stepper {
            model,
            replica,
            gradients: Accumulator::new(model),
            max_gradient_norm: recipe.max_gradient_norm(),
            seed: recipe.seed,
            pass,
            recompute,
            world,
        };
        let saved_bytes = run.metadata.get(METRICS_BYTES).map(|bytes| bytes.parse()).transpose()?;
        let mut metrics = world.on_rank_0(|| Metrics::open(&self.out.join(METRICS), saved_bytes.unwrap_or(0)))?;
        if saved_bytes.is_none() {
            self.validate(model, 0, &mut metrics)?;
        }

        let steps = recipe.steps(self.data);
        let interrupt = Interrupt::watch(console)?;
        let bar = console.bar(steps as u64, "{bar:24} step {pos}/{len}, {eta} left, {msg}")?;
        bar.set_position(run.step as u64);
        bar.reset_eta();
        let mut unprinted = Tally::default();
        let mut all = Tally::default();
        while run.step < steps && !interrupt.has_come(world)? {
            let tally = self.step(&mut stepper, &mut run, &mut metrics)?;
            bar.set_message(tally.summary());
            bar.set_position(run.step as u64);
            unprinted.add(&tally);
            all.add(&tally);

            let is_due = |interval: usize| run.step.is_multiple_of(interval) || run.step == steps;
            if is_due(reports.log_every) {
                console.print(format_args!("step {}: {}", run.step, std::mem::take(&mut unprinted).summary()));
            }
            if is_due(reports.eval_every) {
                self.validate(model, run.step, &mut metrics)?;
            }
            if is_due(reports.save_every) && run.step < steps {
                self.save(model, &mut run, metrics.as_ref())?;
            }
        }
        self.save(model, &mut run, metrics.as_ref())?;
        if all.tokens > 0 {
            console.print(format_args!("the steps took {:.2} s, at {}", all.time.as_secs_f64(), all.speed()));
        }
        Ok(if run.step < steps { Progress::InterruptedAfter(run.step) } else { Progress::Finished })
    }

    fn step(&self, stepper: &mut Stepper, run: &mut Run, metrics: &mut Option<Metrics>) -> Result<Tally> {
        let start = Instant::now();
        let sequences = self.data.step(run.step as u64, self.recipe.sequences_per_step(), self.recipe.seed)?;
        let lr = run.optimiser.learning_rate();
        let step = run.step + 1;
        let (model, world) = (stepper.model, stepper.world);
        let dump = self.reports.first_step.as_deref().filter(|_| step == 1).map(|path| {
            |loss, gradients: &Accumulator| {
                world.on_rank_0(|| dump::write(path, &sequences, loss, model, gradients)).map(drop)
            }
        });
        let outcome = stepper
            .step(run, &sequences, dump.as_ref().map(|dump| dump as Observer))
            .with_context(|| format!("step {step} failed (if the run has diverged, try a lower --lr)"))?;

        let targets = target_count(&sequences);
        if let Some(metrics) = metrics {
            let lines = sequences.iter().filter_map(|sequence| sequence.line).collect();
            let gradient_norm = outcome.gradient_norm;
            metrics.add(&Metric::Step { step, loss: outcome.loss, tokens: targets, lr, gradient_norm, lines })?;
        }
        let tokens = sequences.iter().map(|sequence| sequence.tokens.len() - 1).sum();
        Ok(Tally { loss: outcome.loss * targets as f64, targets, tokens, time: start.elapsed() })
    }

    fn validate(&self, model: &LanguageModel, step: usize, metrics: &mut Option<Metrics>) -> Result<()> {
        let Some(data) = self.validation else { return Ok(()) };
        let evaluation = Evaluation { data, pass: self.pass, counts_right_answers: false };
        let validation_loss = evaluation.run(model, self.world, self.console)?.loss;
        self.console.print(format_args!("step {step}: validation loss {validation_loss:.4}"));
        metrics.as_mut().map_or(Ok(()), |metrics| metrics.add(&Metric::Validation { step, validation_loss }))
    }

    /// The run goes last, so that the results are never behind it.
    fn save(&self, model: &LanguageModel, run: &mut Run, metrics: Option<&Metrics>) -> Result<()> {
        let write = || {
            let metrics = metrics.expect("rank 0 has the metrics");
            if !self.recipe.adapters.are_trained() {
                self.base.save_like(model, self.save_dtype, self.out)?;
            } else if !self.recipe.adapters.merge {
                candle_layers::lora::save(model, self.out)?;
            }
            let path = self.out.join(PLOT);
            let chart = plot::draw(metrics.read()?, self.recipe.steps(self.data))?;
            fs::write(&path, chart).with_context(|| path.display().to_string())?;
            run.metadata.insert(METRICS_BYTES.into(), metrics.sync()?.to_string());
            anyhow::Ok(run.save(model, self.out.join(RUN))?)
        };
        self.world.on_rank_0(write).map(drop)
    }
}
