//! Samples and metrics over the ranks.

use anyhow::{Result, ensure};
use candle_core::Error;
use candle_layers::parallel::{Sampler, World};

use crate::common::assert_refused;
use crate::{Check, gather};

pub const CHECKS: &[Check] = &[
    ("an epoch has each sample once", an_epoch_has_each_sample_once),
    ("only rank 0 works, and all learn of its failure", only_rank_0_works_and_all_learn_of_its_failure),
];

fn an_epoch_has_each_sample_once(world: &World) -> Result<()> {
    for (samples, batch_size) in [(1, 1), (2, 5), (10, 1), (10, 3), (97, 8), (64, 64)] {
        let mut seen = vec![0.0; samples];
        for (index, share) in Sampler::new(samples, batch_size, 3)?.epoch(1, world).enumerate() {
            share.iter().for_each(|&sample| seen[sample as usize] += 1.0);
            let sizes = gather(world, &[share.len() as f64])?.concat();
            ensure!(sizes.iter().sum::<f64>() as usize == batch_size.min(samples - index * batch_size));
            ensure!(sizes.iter().all(|size| (0.0..=1.0).contains(&(sizes[0] - size))), "{sizes:?}");
        }
        ensure!(world.sum(seen)? == vec![1.0; samples]);
    }
    ensure!(world.sum([])? == [0.0; 0]);
    ensure!(world.local_rank() == world.rank(), "all are on this machine");
    Ok(())
}

fn only_rank_0_works_and_all_learn_of_its_failure(world: &World) -> Result<()> {
    ensure!(world.on_rank_0(|| anyhow::Ok(7))? == (world.rank() == 0).then_some(7));
    let expected = if world.rank() == 0 { "the disk is full" } else { "rank 0 failed" };
    assert_refused(world.on_rank_0(|| Err::<(), _>(Error::msg("the disk is full"))), &[expected]);
    Ok(())
}
