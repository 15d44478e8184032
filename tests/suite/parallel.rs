//! A parallel program as one process. `tests/parallel` has the checks on several.

use anyhow::Result;
use candle_core::{DType, Module, Tensor};
use candle_layers::optim::Accumulator;
use candle_layers::parallel::{self, LocalLoss, Replica, Sampler, World};
use candle_layers::{Generator, Layer, Linear, LinearOptions};

use crate::CPU;
use crate::common::*;

/// One test, since MPI starts only once in a process.
#[test]
fn alone_a_rank_is_the_whole_job() -> Result<()> {
    parallel::run(|world| {
        assert_eq!((world.rank(), world.size(), world.local_rank(), world.share(5)), (0, 1, 0, 0..5));
        assert_eq!(world.sum([1.5, 2.0])?, [1.5, 2.0]);
        assert_eq!(world.on_rank_0(|| anyhow::Ok(3))?, Some(3));
        a_sum_is_divided_by_its_count(world)?;
        a_count_of_0_gives_zeros(world)?;
        mistakes_show_before_a_launch_on_many(world)?;
        the_sampler_has_pytorchs_order(world)
    })
}

fn linear() -> Result<Linear> {
    Ok(LinearOptions::new(1, 1).build(DType::F32, CPU, &mut Generator::new(0))?)
}

fn a_sum_is_divided_by_its_count(world: &World) -> Result<()> {
    let mut model = linear()?;
    let mut replica = Replica::new(world, &mut model)?;
    let x = Tensor::new(&[[1f32], [5.0]], CPU)?;
    for (local, expected) in [(LocalLoss::MeanOf(2.0), 6.0), (LocalLoss::SumOf(2.0), 3.0)] {
        let mut gradients = Accumulator::new(&model);
        replica.backward(&model.forward(&x)?, local, &mut gradients)?;
        for count in [-1.0, f64::NAN] {
            assert_refused(replica.average(LocalLoss::SumOf(count), &mut gradients), &["the count must be"]);
        }
        assert_eq!(values(gradients.get("weight").unwrap()), [expected]);
    }
    Ok(())
}

fn a_count_of_0_gives_zeros(world: &World) -> Result<()> {
    let mut model = linear()?;
    let mut replica = Replica::new(world, &mut model)?;
    let mut gradients = Accumulator::new(&model);
    replica.backward(&model.forward(&Tensor::new(&[[f32::NAN]], CPU)?)?, LocalLoss::MeanOf(0.0), &mut gradients)?;
    assert_eq!(values(gradients.get("weight").unwrap()), [0.0]);
    Ok(())
}

fn mistakes_show_before_a_launch_on_many(world: &World) -> Result<()> {
    let mut model = linear()?;
    let mut replica = Replica::new(world, &mut model)?;
    let mut step = |model: &Linear| replica.average(LocalLoss::MeanOf(1.0), &mut Accumulator::new(model));
    assert_refused(world.on_rank_0(|| step(&model)), &["a step", "within `on_rank_0`"]);
    assert_refused(world.on_rank_0(|| world.sum([1.0])), &["`sum`", "within `on_rank_0`"]);
    step(&model)?;
    model.to_dtype(DType::F64)?;
    assert_refused(step(&model), &["weight", "make it again"]);
    Ok(())
}

/// `DistributedSampler(range(10), 1, 0, seed=7)`, at its epochs 0 and 3.
fn the_sampler_has_pytorchs_order(world: &World) -> Result<()> {
    let sampler = Sampler::new(10, 4, 7)?;
    let batches = |sampler: Sampler, epoch| Vec::from_iter(sampler.epoch(epoch, world));
    assert_eq!(batches(sampler, 0).concat(), [5, 0, 3, 4, 1, 7, 9, 6, 8, 2]);
    assert_eq!(batches(sampler, 3).concat(), [7, 4, 6, 1, 3, 5, 9, 8, 2, 0]);
    assert_eq!(batches(sampler.shuffle(false), 3), [&[0, 1, 2, 3][..], &[4, 5, 6, 7], &[8, 9]]);
    assert_eq!(batches(sampler.shuffle(false).drop_last(true), 0), [[0, 1, 2, 3], [4, 5, 6, 7]]);
    assert_eq!(batches(Sampler::new(3, usize::MAX, u64::MAX)?, 1).len(), 1);
    assert!(batches(Sampler::new(0, 4, 0)?, 0).is_empty());
    assert_refused(Sampler::new(10, 0, 0), &["batch_size"]);
    assert_refused(Sampler::new(1 << 32, 1, 0), &["samples", "4294967296"]);
    Ok(())
}
