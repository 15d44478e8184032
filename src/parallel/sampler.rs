//! Splits a data set's samples among the ranks.

use candle_core::{DType, Result, bail};

use super::world::World;
use crate::random::Generator;
use crate::tensor::check_room;

/// Cuts each epoch into batches, and each batch into the ranks' shares.
///
/// Every sample comes once in an epoch, and the batches are the same for any number of ranks. The order is that of
/// PyTorch's `DistributedSampler`, but no sample is repeated to even out the shares: [`LocalLoss`](super::LocalLoss)
/// weighs them.
///
/// ```
/// # use candle_layers::parallel::{self, Sampler};
/// # parallel::run(|world| {
/// let sampler = Sampler::new(10, 4, 0)?;
/// let sizes = Vec::from_iter(sampler.epoch(0, world).map(|indices| indices.len()));
/// assert_eq!(sizes, [4, 4, 2]); // on one rank
/// # Ok::<(), candle_core::Error>(())
/// # }).unwrap();
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampler {
    samples: u32,
    batch_size: usize,
    seed: u64,
    shuffle: bool,
    drop_last: bool,
}

impl Sampler {
    /// One for fewer than 2³² `samples`. `batch_size` is that of all ranks together, and all must give the same `seed`.
    pub fn new(samples: usize, batch_size: usize, seed: u64) -> Result<Self> {
        let Ok(samples) = u32::try_from(samples) else {
            bail!("Sampler: samples must be at most {}, but is {samples}", u32::MAX)
        };
        if batch_size == 0 {
            bail!("Sampler: batch_size must be at least 1, but is 0")
        }
        // An epoch's order, and one batch of it.
        let indices = samples as usize + batch_size.min(samples as usize);
        if check_room(indices, DType::U32).is_err() {
            bail!("Sampler: not enough memory for the order of {samples} samples")
        }
        Ok(Self { samples, batch_size, seed, shuffle: true, drop_last: false })
    }

    /// Whether each epoch has a random order of its own, as it has by default.
    #[must_use]
    pub fn shuffle(self, shuffle: bool) -> Self {
        Self { shuffle, ..self }
    }

    /// Whether a short last batch is left out. By default it isn't.
    #[must_use]
    pub fn drop_last(self, drop_last: bool) -> Self {
        Self { drop_last, ..self }
    }

    /// The number of batches in an epoch, on every rank.
    pub fn batches_per_epoch(&self) -> usize {
        let samples = self.samples as usize;
        if self.drop_last { samples / self.batch_size } else { samples.div_ceil(self.batch_size) }
    }

    /// The indices of this rank's samples in each batch. A rank may get none if a batch has fewer samples than there
    /// are ranks.
    pub fn epoch<'w>(&self, epoch: usize, world: &'w World) -> impl ExactSizeIterator<Item = Vec<u32>> + use<'w> {
        let order = if self.shuffle {
            Generator::new(self.seed.wrapping_add(epoch as u64)).permutation(self.samples)
        } else {
            (0..self.samples).collect()
        };
        let batch_size = self.batch_size;
        (0..self.batches_per_epoch()).map(move |index| {
            let rest = &order[index * batch_size..];
            rest[world.share(rest.len().min(batch_size))].to_vec()
        })
    }
}
