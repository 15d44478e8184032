//! The flags that decide what a run learns. A resumed run must have the same.

use anyhow::{Context, Result, ensure};
use candle_core::DType;
use candle_layers::optim::{AdamWOptions, CosineAnnealingLROptions, OptimizerConfig, PolynomialLROptions, Schedule};
use candle_layers::optim::{GradScaler, GradScalerOptions, Run};
use candle_layers::{Generator, Layer};
use serde::Serialize;

use super::adapters::Adapters;
use crate::data::Dataset;
use crate::flags::{DEFAULT_LENGTH, between, count, non_negative};
use crate::model::LanguageModel;
use crate::pretrained::Pretrained;

const DEFAULT_EPOCHS: f64 = 3.0;
const DEFAULT_WARMUP_SHARE: f64 = 0.05;

#[derive(clap::Args, Serialize)]
#[command(next_help_heading = "Training")]
#[serde(rename_all = "kebab-case")]
pub struct Recipe {
    /// Passes over the data, which may be a fraction [default: 3]
    #[arg(long, value_parser = between(0.0, 1e6), conflicts_with = "steps")]
    epochs: Option<f64>,
    /// The number of optimiser steps, in the place of --epochs
    #[arg(long)]
    steps: Option<u32>,
    /// Sequences in a batch, on all ranks together
    #[arg(long, default_value_t = 8, value_parser = count(1 << 12))]
    pub batch: usize,
    /// Batches in a step. Every token of the step has the same weight
    #[arg(long, default_value_t = 1, value_parser = count(1 << 12))]
    accumulate: usize,
    /// The most tokens in a sequence. A longer chat is cut, and a longer text is split
    #[arg(long, default_value_t = DEFAULT_LENGTH, value_parser = count(1 << 20))]
    pub length: usize,
    /// The highest learning rate [default: 2e-4 for adapters, and 2e-5 for the whole model]
    #[arg(long, value_parser = non_negative())]
    lr: Option<f64>,
    /// How the rate falls after the warm-up
    #[arg(long, value_enum, default_value_t)]
    schedule: Curve,
    /// The steps in which the rate rises from 0 [default: a twentieth of all]
    #[arg(long)]
    warmup: Option<u32>,
    /// AdamW's weight decay, which spares biases and norms
    #[arg(long, default_value_t = 0.0, value_parser = non_negative())]
    weight_decay: f64,
    /// The largest norm of a step's gradients. With 0 they are not clipped
    #[arg(long, default_value_t = 1.0, value_parser = non_negative())]
    clip: f64,
    /// The seed of the data's order, of new adapters and of dropout
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// A layer or parameter to leave as it is, such as model.embed_tokens, with whatever is tied to it. May be
    /// repeated
    #[arg(long)]
    freeze: Vec<String>,
    /// How many of the first decoder blocks to leave as they are
    #[arg(long, default_value_t = 0)]
    freeze_blocks: usize,
    #[command(flatten)]
    #[serde(flatten)]
    pub adapters: Adapters,
}

#[derive(Clone, Copy, Default, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
enum Curve {
    #[default]
    Cosine,
    Linear,
    Constant,
}

impl Recipe {
    pub fn sequences_per_step(&self) -> u64 {
        (self.batch * self.accumulate) as u64
    }

    pub fn steps(&self, data: &Dataset) -> usize {
        let per_epoch = data.steps_per_epoch(self.sequences_per_step()) as f64;
        self.steps.map_or_else(|| (self.epochs.unwrap_or(DEFAULT_EPOCHS) * per_epoch).ceil() as usize, |n| n as usize)
    }

    pub fn max_gradient_norm(&self) -> f64 {
        if self.clip == 0.0 { f64::INFINITY } else { self.clip }
    }

    /// Leaves trainable what is to be trained.
    pub fn prepare(&self, model: &mut LanguageModel, base: &Pretrained) -> Result<()> {
        self.adapters.apply(model, base, self.seed)?;
        let blocks = (0..self.freeze_blocks).map(|index| format!("model.layers.{index}"));
        for path in self.freeze.iter().cloned().chain(blocks) {
            model.freeze(&path).with_context(|| format!("freezing {path}"))?;
        }
        ensure!(!model.trainable_variables().is_empty(), "every parameter is frozen");
        Ok(())
    }

    pub fn new_run(&self, model: &LanguageModel, steps: usize) -> Result<Run> {
        let lr = self.lr.unwrap_or(if self.adapters.are_trained() { 2e-4 } else { 2e-5 });
        let options = AdamWOptions::default().lr(lr).weight_decay(self.weight_decay);
        let optimiser = OptimizerConfig::new(options).decay_biases_and_norms(false).build(model)?;

        let warmup = self.warmup.map_or((DEFAULT_WARMUP_SHARE * steps as f64) as usize, |steps| steps as usize);
        let decay = steps.saturating_sub(warmup).max(1);
        let schedule = match self.schedule {
            Curve::Cosine => Schedule::new(CosineAnnealingLROptions::new(decay))?,
            Curve::Linear => Schedule::new(PolynomialLROptions::default().total_iters(decay))?,
            Curve::Constant => Schedule::default(),
        };
        let mut run = Run::new(optimiser, schedule.warmup(warmup, 0.0)?, Generator::new(self.seed));
        run.scaler = GradScaler::new(GradScalerOptions::default().enabled(model.dtype() == DType::F16))?;
        Ok(run)
    }
}
