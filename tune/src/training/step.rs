//! One optimiser step.

use std::path::Path;

use candle_core::{Result, Tensor};
use candle_layers::optim::{Accumulator, Run};
use candle_layers::parallel::{LocalLoss, Replica, World};
use candle_layers::{autograd, defer_checks, functional};

use super::dump;
use super::recipe::Recipe;
use crate::data::{PassSize, Sequence, pad};
use crate::evaluation::read_scalar;
use crate::model::{LanguageModel, PassOptions};
use crate::seeds;

/// Keeps the seeds of dropout apart from those of the data's order.
const DROPOUT_STREAM: u64 = u64::MAX;

pub struct Stepper<'a> {
    pub model: &'a LanguageModel,
    pub replica: Replica<'a>,
    pub gradients: Accumulator,
    pub recipe: &'a Recipe,
    pub pass: PassSize,
    pub recompute: bool,
    pub world: &'a World,
}

pub struct Outcome {
    /// The mean over the targets of all ranks.
    pub loss: f64,
    pub gradient_norm: f64,
}

impl Stepper<'_> {
    /// Learns from `sequences`, which are those of all ranks. It writes them and their gradients to any `dump`.
    pub fn step(&mut self, run: &mut Run, sequences: &[Sequence], dump: Option<&Path>) -> Result<Outcome> {
        let targets = target_count(sequences) as f64;
        // On a GPU the host waits only once the step is done.
        let (own_loss, norm) = defer_checks(|| {
            // Gradients that overflow f16 lower the scale, and the step is tried again.
            let own_loss = loop {
                self.gradients.zero_grad();
                let own_loss = self.accumulate(run, &sequences[self.world.share(sequences.len())])?;
                if run.scaler.unscale(&mut self.gradients)? {
                    break own_loss;
                }
            };
            if let Some(path) = dump {
                let loss = self.total(own_loss.as_ref())? / targets;
                self.world.on_rank_0(|| dump::write(path, sequences, loss, self.model, &self.gradients))?;
            }
            let norm = self.gradients.clip_norm_on_device(self.recipe.max_gradient_norm())?;
            self.gradients.step(&mut run.optimiser)?;
            self.gradients.zero_grad();
            Ok((own_loss, norm))
        })?;
        run.advance();
        Ok(Outcome { loss: self.total(own_loss.as_ref())? / targets, gradient_norm: read_scalar(&norm)? })
    }

    /// Leaves the gradients of the mean over all ranks' targets, and gives the summed loss of this rank's, if any.
    fn accumulate(&mut self, run: &Run, own: &[Sequence]) -> Result<Option<Tensor>> {
        let local = LocalLoss::SumOf(target_count(own) as f64);
        let passes = self.pass.split(own);
        let count = passes.len();
        if count == 0 {
            self.replica.average(local, &mut self.gradients)?;
        }
        let mut sum: Option<Tensor> = None;
        for (index, sequences) in passes.enumerate() {
            let place = [DROPOUT_STREAM, run.step as u64, self.world.rank() as u64, index as u64];
            let dropout_seed = Some(seeds::derive(self.recipe.seed, place));
            let batch = pad(sequences, self.model.device())?;
            let states = self.model.states(&batch, PassOptions { recompute: self.recompute, dropout_seed })?;
            let loss = self.model.loss(&states, &batch.targets)?;
            let scaled = run.scaler.scale(&loss)?;
            if index + 1 < count {
                self.gradients.add(&autograd::backward(&scaled)?)?;
            } else {
                self.replica.backward(&scaled, local, &mut self.gradients)?;
            }
            sum = Some(match sum {
                Some(earlier) => functional::add(&earlier, loss.detach())?,
                None => loss.detach(),
            });
        }
        Ok(sum)
    }

    fn total(&self, own_loss: Option<&Tensor>) -> Result<f64> {
        let [total] = self.world.sum([own_loss.map_or(Ok(0.0), read_scalar)?])?;
        Ok(total)
    }
}

pub fn target_count(sequences: &[Sequence]) -> usize {
    sequences.iter().map(|sequence| sequence.tokens.target_count()).sum()
}
