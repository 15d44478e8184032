//! Data-parallel training, as one process.

use candle_core::Result;
use candle_layers::optim::Accumulator;
use candle_layers::parallel::{self, LocalLoss, Replica, Sampler, World};

use crate::check::{close, copyable, plain_data};
use crate::making::{line, output};

pub fn run() -> Result<()> {
    parallel::run(work)
}

fn work(world: &World) -> Result<()> {
    assert_eq!((world.rank(), world.local_rank(), world.size(), world.share(5)), (0, 0, 1, 0..5));
    assert_eq!(world.sum([1.0f64, 2.0])?, [1.0, 2.0]);
    assert_eq!(world.on_rank_0(|| Ok::<u32, candle_core::Error>(7))?, Some(7));

    let sampler = Sampler::new(5, 2, 0)?.shuffle(false);
    let batches: Vec<Vec<u32>> = sampler.epoch(0, world).collect();
    assert_eq!(batches, [vec![0u32, 1], vec![2, 3], vec![4]]);
    assert_eq!((sampler.batches_per_epoch(), sampler.drop_last(true).epoch(0, world).len()), (3, 2));
    copyable(&(sampler, LocalLoss::MeanOf(1.0)));
    plain_data(&(sampler, LocalLoss::SumOf(1.0)));

    // On one rank a mean stays as it is, and a sum is divided by its count.
    let mut layer = line();
    let mut replica = Replica::new(world, &mut layer)?.bucket_bytes(1024).broadcast_buffers(false);
    let mut gradients = Accumulator::new(&layer);
    replica.backward(&output(&layer, [4.0, 8.0])?, LocalLoss::MeanOf(4.0), &mut gradients)?;
    close(gradients.get("weight").unwrap(), &[4.0, 8.0]);
    replica.average(LocalLoss::SumOf(4.0), &mut gradients)?;
    close(gradients.get("weight").unwrap(), &[1.0, 2.0]);
    Ok(())
}
