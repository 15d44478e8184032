//! Buffers and random streams over the ranks, and runs that resume.

use anyhow::{Result, ensure};
use candle_core::{DType, Tensor};
use candle_layers::optim::{Accumulator, AdamWOptions, OptimizerConfig, Run, Schedule};
use candle_layers::parallel::{LocalLoss, Replica, World};
use candle_layers::{Dropout, Generator, Layer, Sequential};
use serde_json::json;

use crate::common::{check_close, random, values};
use crate::{CPU, Check, build, check_equal_on_all_ranks, gather, linear, state_of};

pub const CHECKS: &[Check] = &[
    ("buffers are rank 0's", buffers_are_rank_0s),
    ("each rank has its own masks", each_rank_has_its_own_masks),
    ("a resumed run is the unbroken one", a_resumed_run_is_the_unbroken_one),
];

fn buffers_are_rank_0s(world: &World) -> Result<()> {
    let own = world.rank() as f32;
    for broadcasts in [true, false] {
        let mut model = build(json!([{"type": "BatchNorm1d", "num_features": 1, "momentum": null}]), 0)?;
        let x = Tensor::new(&[[own + 1.0], [own + 3.0]], CPU)?;
        for _ in 0..world.rank() {
            model.forward(&x)?;
        }
        let mut replica = Replica::new(world, &mut model)?.broadcast_buffers(broadcasts);
        let statistics = |model: &Sequential| Vec::from_iter(model.buffers().iter().flat_map(values));
        ensure!(statistics(&model) == [0.0, 1.0, 0.0]);
        replica.backward(&model.forward(&x)?, LocalLoss::MeanOf(2.0), &mut Accumulator::new(&model))?;
        let mean = if broadcasts { 2.0 } else { f64::from(own) + 2.0 };
        check_close(&statistics(&model), &[mean, 2.0, 1.0], 1e-6, 0.0)?;
    }
    Ok(())
}

fn each_rank_has_its_own_masks(world: &World) -> Result<()> {
    let mask = |dropout: &Dropout| anyhow::Ok(values(&dropout.forward(&Tensor::ones(256, DType::F32, CPU)?)?));
    let check_distinct = |own: Vec<f64>| {
        ensure!(gather(world, &own)?.iter().filter(|other| **other == own).count() == 1);
        Ok(())
    };
    let mut dropout = Dropout::default().with_seed(5);
    Replica::new(world, &mut dropout)?;
    let first = mask(&dropout)?;
    ensure!((first == mask(&Dropout::default().with_seed(5))?) == (world.rank() == 0));
    check_distinct(first)?;

    check_distinct(mask(&dropout.deep_clone()?)?)?;
    dropout.reset(&mut Generator::new(0))?;
    check_distinct(mask(&dropout)?)?;
    let file = tempfile::NamedTempFile::new()?;
    dropout.save(file.path())?;
    dropout.load(file.path())?;
    check_distinct(mask(&dropout)?)
}

/// The ranks start from seeds of their own, and draw unequally often.
fn a_resumed_run_is_the_unbroken_one(world: &World) -> Result<()> {
    let layers = json!([linear(3, 8), {"type": "BatchNorm1d", "num_features": 8}, "dropout", linear(8, 1)]);
    let train = |model: &mut Sequential, run: &mut Run, replica: &mut Replica| -> Result<()> {
        for _ in 0..5 {
            let mut gradients = Accumulator::new(model);
            for micro_batch in 0..=world.rank() {
                let x = random((4, 3), (100 * run.step + 10 * world.rank() + micro_batch) as u64);
                gradients.backward(&model.forward(&x)?.sqr()?)?;
            }
            replica.average(LocalLoss::SumOf(4.0 * (world.rank() + 1) as f64), &mut gradients)?;
            gradients.step(&mut run.optimiser)?;
            run.advance();
        }
        Ok(())
    };
    let [owner] = world.sum([if world.rank() == 0 { std::process::id().into() } else { 0.0 }])?;
    let folder = std::env::temp_dir().join(format!("candle-layers-parallel-{owner}"));

    let mut unbroken = build(layers.clone(), world.rank() as u64)?;
    let mut replica = Replica::new(world, &mut unbroken)?;
    let optimiser = OptimizerConfig::new(AdamWOptions::default()).build(&unbroken)?;
    let mut run = Run::new(optimiser, Schedule::default(), Generator::new(0));
    train(&mut unbroken, &mut run, &mut replica)?;
    world.on_rank_0(|| run.save(&unbroken, &folder))?;
    train(&mut unbroken, &mut run, &mut replica)?;

    let mut resumed = build(layers, 99)?;
    let mut run = Run::resume(&mut resumed, &folder)?;
    let mut replica = Replica::new(world, &mut resumed)?;
    world.on_rank_0(|| anyhow::Ok(std::fs::remove_dir_all(&folder)?))?;
    train(&mut resumed, &mut run, &mut replica)?;
    ensure!(state_of(&resumed) == state_of(&unbroken));
    check_equal_on_all_ranks(world, &resumed)
}
