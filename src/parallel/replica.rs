//! One rank's copy of a model, kept in step with the others'.

use std::collections::HashSet;

use candle_core::{Result, Tensor, TensorId, bail};

use super::agreement::describe;
use super::align::{check_replicable, copy_rank_0, facts_of, streams_of};
use super::buckets::Exchange;
use super::local_loss::LocalLoss;
use super::world::World;
use crate::autograd::{self, IncrementalPass};
use crate::backend::collective::Engine;
use crate::backend::filled;
use crate::ops::mul;
use crate::optim::Accumulator;
use crate::random::Stream;
use crate::tensor::crc32_of;
use crate::tree::{Layer, make_fillable};

/// Large enough that a message's latency hardly counts, and small enough that most of a small model's exchange overlaps
/// its backward pass.
const DEFAULT_BUCKET_BYTES: usize = 8 << 20;
/// Reading every weight is slow, and waits for a GPU. It is done at each power of two, and at least this often.
const STEPS_BETWEEN_CHECKSUMS: u64 = 256;

const NEW: &str = "`Replica::new`";
const STEP: &str = "a step of its `Replica`";

/// PyTorch's `DistributedDataParallel`: it averages an [`Accumulator`]'s gradients over the ranks.
///
/// Make it after the model has been loaded, cast, moved, unfrozen or given adapters. In each optimiser step, call
/// [`backward`](Self::backward) or [`average`](Self::average) once, before unscaling and clipping. Every rank then
/// holds the same gradients, and takes the same step.
///
/// ```
/// # use candle_core::{DType, Device, Module, Tensor};
/// # use candle_layers::optim::{Accumulator, AdamW};
/// # use candle_layers::{Generator, Layer, LinearOptions, loss::mse_loss};
/// use candle_layers::parallel::{self, LocalLoss, Replica};
///
/// parallel::run(|world| {
///     # let mut model = LinearOptions::new(4, 4).build(DType::F32, &Device::Cpu, &mut Generator::new(0))?;
///     # let x = Tensor::ones((8, 4), DType::F32, &Device::Cpu)?;
///     let mut replica = Replica::new(world, &mut model)?;
///     let mut optimiser = AdamW::new_lr(model.trainable_variables(), 1e-3)?;
///     let mut gradients = Accumulator::new(&model);
///     replica.backward(&mse_loss(&model.forward(&x)?, &x)?, LocalLoss::MeanOf(8.0), &mut gradients)?;
///     gradients.step(&mut optimiser)
/// })?;
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Replica<'w> {
    world: &'w World,
    parameters: HashSet<TensorId>,
    buffers: Vec<Tensor>,
    streams: Vec<Stream>,
    bucket_bytes: usize,
    broadcasts_buffers: bool,
    steps: u64,
}

impl<'w> Replica<'w> {
    /// Overwrites the parameters and buffers of `model` with rank 0's, in place, and gives its Dropout masks of this
    /// rank's own. If the ranks' models differ in a layer, an option, a shape, a dtype, a tie or in what is frozen,
    /// each gets an error that names the first difference.
    pub fn new(world: &'w World, model: &mut dyn Layer) -> Result<Self> {
        world.check_can_communicate(NEW)?;
        if let Some(peers) = world.peers() {
            make_fillable(model, &Default::default())?;
            world.barrier(NEW, facts_of(model), 0.0)?;
            check_replicable(model)?;
            world.poison_on_failure(|| copy_rank_0(peers, model))?;
        }
        // An earlier model's SyncBatchNorm says nothing of this one. If it is still in use, its next pass says so.
        world.shares_statistics.set(false);
        Ok(Self {
            world,
            parameters: model.parameters().iter().map(Tensor::id).collect(),
            buffers: model.buffers(),
            streams: streams_of(model),
            bucket_bytes: DEFAULT_BUCKET_BYTES,
            broadcasts_buffers: true,
            steps: 0,
        })
    }

    /// The most gradients in one message, 8 MiB by default. A larger parameter travels alone.
    #[must_use]
    pub fn bucket_bytes(self, bucket_bytes: usize) -> Self {
        Self { bucket_bytes, ..self }
    }

    /// Whether each step gives all ranks rank 0's buffers, such as BatchNorm's running statistics, as it does by
    /// default. Turn it off if they are large and never change.
    #[must_use]
    pub fn broadcast_buffers(self, broadcasts_buffers: bool) -> Self {
        Self { broadcasts_buffers, ..self }
    }

    /// Adds the gradients of `loss`, the step's last micro-batch, and does what [`average`](Self::average) does. The
    /// later layers' gradients travel while those of the earlier ones are computed.
    ///
    /// It frees the graph, as [`autograd::backward`](autograd::backward()) does.
    pub fn backward(&mut self, loss: &Tensor, local: LocalLoss, gradients: &mut Accumulator) -> Result<()> {
        self.step(Some(loss), local, gradients)
    }

    /// Replaces `gradients` by their average over the ranks, in f32 for half-precision parameters. A parameter that
    /// only some ranks used counts as zero on the others, and one that none used still has no gradient.
    ///
    /// A rank that has no samples in a step calls this, with a count of 0, while the others call
    /// [`backward`](Self::backward). With a [`SyncBatchNorm`](crate::SyncBatchNorm) it must do as they do, on an empty
    /// batch, and its loss must be finite. While such a layer is in use, no replica overlaps its averaging.
    pub fn average(&mut self, local: LocalLoss, gradients: &mut Accumulator) -> Result<()> {
        self.step(None, local, gradients)
    }

    fn step(&mut self, loss: Option<&Tensor>, local: LocalLoss, gradients: &mut Accumulator) -> Result<()> {
        let count = local.count()?;
        self.world.check_can_communicate(STEP)?;
        self.check_same_parameters(gradients)?;
        let Some(peers) = self.world.peers() else { return step_alone(loss, local.factor(count), gradients) };
        self.steps += 1;
        let total = self.world.barrier(STEP, self.facts(local, gradients)?, count)?;
        if !self.world.shares_statistics.get() {
            return self.world.poison_on_failure(|| self.exchange(peers, loss, local.factor(total), gradients));
        }
        let factor = self.backward_across_ranks(loss, local, total, gradients)?;
        self.world.barrier("the end of its backward pass", Vec::new(), 0.0)?;
        self.world.poison_on_failure(|| self.exchange(peers, None, factor, gradients))
    }

    /// Gives what the gradients are still to be multiplied by. Through a `SyncBatchNorm` each rank's loss reaches the
    /// other ranks' gradients, so that factor must be the same on all.
    fn backward_across_ranks(
        &self,
        loss: Option<&Tensor>,
        local: LocalLoss,
        total: f64,
        gradients: &mut Accumulator,
    ) -> Result<f64> {
        let is_only_micro_batch = gradients.missing().len() == gradients.parameters().count();
        let factor = match (local, loss) {
            (LocalLoss::SumOf(_), _) => LocalLoss::SumOf(total).factor(total),
            (LocalLoss::MeanOf(_), Some(loss)) if is_only_micro_batch => {
                gradients.add(&autograd::backward(&mul(loss, local.factor(total))?)?)?;
                return Ok(1.0);
            }
            (LocalLoss::MeanOf(count), _) if count * self.world.size() as f64 == total => local.factor(total),
            (LocalLoss::MeanOf(count), _) => bail!(
                "Replica: this rank counts {count} of {total}, and a SyncBatchNorm has mixed the ranks' gradients \
                 already; sum the losses of the micro-batches, and give `LocalLoss::SumOf`"
            ),
        };
        if let Some(loss) = loss {
            gradients.add(&autograd::backward(loss)?)?;
        }
        Ok(factor)
    }

    /// Refuses a parameter that was made after the replica: it was never synchronised across the ranks, and the model's
    /// buffers may have been replaced too.
    fn check_same_parameters(&self, gradients: &Accumulator) -> Result<()> {
        match gradients.parameters().find(|(_, parameter)| !self.parameters.contains(&parameter.id())) {
            Some((name, _)) => bail!(
                "Replica: its model had no such variable as {name}; \
                 make it again after casting, moving, unfreezing or attaching adapters"
            ),
            None => Ok(()),
        }
    }

    fn facts(&self, local: LocalLoss, gradients: &Accumulator) -> Result<Vec<String>> {
        let mut facts = vec![
            format!("reached step {} of its `Replica`", self.steps),
            format!("buckets of {} bytes", self.bucket_bytes),
            format!("`broadcast_buffers({})`", self.broadcasts_buffers),
        ];
        if self.world.shares_statistics.get() {
            facts.push(format!("a `LocalLoss::{}`", if let LocalLoss::MeanOf(_) = local { "MeanOf" } else { "SumOf" }));
        }
        facts.extend(gradients.parameters().map(|(name, tensor)| describe("trainable parameter", name, tensor)));
        if self.steps.is_power_of_two() || self.steps.is_multiple_of(STEPS_BETWEEN_CHECKSUMS) {
            for (name, weight) in gradients.parameters() {
                let checksum = crc32_of([Ok(weight.clone())])?;
                facts.push(format!("values with checksum {checksum:08x} in {name} before step {}", self.steps));
            }
        }
        Ok(facts)
    }

    fn exchange(
        &self,
        peers: &dyn Engine,
        loss: Option<&Tensor>,
        factor: f64,
        gradients: &mut Accumulator,
    ) -> Result<()> {
        let pass = loss.map(IncrementalPass::begin).transpose()?;
        let exchange = Exchange::start(peers, gradients, pass, factor, self.bucket_bytes)?;
        let is_used = self.sync_usage_and_streams(peers, &exchange.had_gradient)?;
        exchange.finish(gradients, &is_used)?;
        if self.broadcasts_buffers {
            self.buffers.iter().try_for_each(|buffer| peers.broadcast(buffer))?;
        }
        Ok(())
    }

    /// One message tells which parameters had a gradient on any rank, and how often any has drawn from each stream.
    /// Every rank then skips to the highest count, so that rank 0's checkpoint can resume them all.
    fn sync_usage_and_streams(&self, peers: &dyn Engine, had_gradient: &[bool]) -> Result<Vec<bool>> {
        let own_calls = self.streams.iter().map(Stream::calls);
        let words = peers.maximum(own_calls.chain(had_gradient.iter().map(|&had| had.into())).collect())?;
        let (calls, used) = words.split_at(self.streams.len());
        for (stream, &calls) in self.streams.iter().zip(calls) {
            stream.skip_to(calls);
        }
        Ok(used.iter().map(|&used| used == 1).collect())
    }
}

/// A mean's gradients stay as they are, so they match, bit for bit, those of a loop without a replica.
fn step_alone(loss: Option<&Tensor>, factor: f64, gradients: &mut Accumulator) -> Result<()> {
    if let Some(loss) = loss {
        gradients.add(&autograd::backward(loss)?)?;
    }
    match factor {
        1.0 => Ok(()),
        0.0 => replace_by_zeros(gradients),
        _ => gradients.scale(factor),
    }
}

/// The gradient of a mean over nothing may be NaN, which no factor would turn into zero.
fn replace_by_zeros(gradients: &mut Accumulator) -> Result<()> {
    for index in 0..gradients.parameters().count() {
        if let Some(sum) = gradients.replace_at(index, None) {
            gradients.replace_at(index, Some(filled(0.0, sum.shape(), sum.dtype(), sum.device())?));
        }
    }
    Ok(())
}
