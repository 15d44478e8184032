//! Ranks that differ get an error that names the difference, and can go on afterwards.

use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_layers::optim::{Accumulator, OptimizerConfig, SGDOptions};
use candle_layers::parallel::{LocalLoss, Replica, World};
use candle_layers::{Layer, Linear, Sequential};
use serde_json::json;

use crate::common::assert_refused;
use crate::{CPU, Check, build, is_last, linear};

pub const CHECKS: &[Check] = &[
    ("models that differ", models_that_differ),
    ("calls that differ", calls_that_differ),
    ("weights that have come apart", weights_that_have_come_apart),
];

fn usual() -> Result<Sequential> {
    build(json!([linear(2, 2), "relu", linear(2, 2)]), 0)
}

fn changed(change: impl FnOnce(&mut Sequential) -> candle_core::Result<()>) -> Result<Sequential> {
    let mut model = usual()?;
    change(&mut model)?;
    Ok(model)
}

fn models_that_differ(world: &World) -> Result<()> {
    let first = usual()?.parameters();
    let tied = || Linear::new(first[0].clone(), Some(first[1].clone()));
    let cases = [
        (build(json!([linear(2, 2), "relu", linear(2, 3)]), 0)?, ["out_features=2", "out_features=3"]),
        (build(json!([linear(2, 2), "tanh", linear(2, 2)]), 0)?, ["ReLU(", r#"Tanh() at "1""#]),
        (build(json!([linear(2, 2), "relu"]), 0)?, [r#"at "2""#, "the parameter 0.weight"]),
        (changed(|model| model.freeze("2.bias"))?, ["the parameter 2.bias", "the frozen parameter 2.bias"]),
        (changed(|model| model.to_dtype(DType::BF16))?, ["0.weight, of f32 [2, 2]", "0.weight, of bf16 [2, 2]"]),
        (Sequential::new().with(tied()).with(candle_layers::ReLU::default()).with(tied()), ["2.weight", "0 layers"]),
    ];
    for (odd, [of_rank_0, of_the_last]) in cases {
        let mut model = if is_last(world) { odd } else { usual()? };
        let phrases = ["the ranks differ", of_rank_0, &format!("rank {} has", world.size() - 1), of_the_last];
        assert_refused(Replica::new(world, &mut model), &phrases);
    }
    Ok(())
}

fn calls_that_differ(world: &World) -> Result<()> {
    let mut model = usual()?;
    let mut replica = Replica::new(world, &mut model)?;
    let local = LocalLoss::MeanOf(1.0);
    assert_refused(world.sum(vec![0.0; 1 + usize::from(is_last(world))]), &["1 values", "2 values"]);

    if is_last(world) {
        model.freeze("0")?;
    }
    let outcome = replica.average(local, &mut Accumulator::new(&model));
    assert_refused(outcome, &["trainable parameter 0.weight", "trainable parameter 2.weight"]);

    let outcome =
        if is_last(world) { world.sum([1.0]).map(drop) } else { replica.average(local, &mut Accumulator::new(&model)) };
    assert_refused(outcome, &["rank 0 has reached a step", "has reached `sum`"]);
    Ok(())
}

fn weights_that_have_come_apart(world: &World) -> Result<()> {
    let mut model = build(json!([linear(2, 2)]), 0)?;
    let mut replica = Replica::new(world, &mut model)?;
    let rate = if is_last(world) { 0.2 } else { 0.1 };
    let mut optimiser = OptimizerConfig::new(SGDOptions::default().lr(rate)).build(&model)?;
    let mut step = || {
        let mut gradients = Accumulator::new(&model);
        let loss = model.forward(&Tensor::ones((1, 2), DType::F32, CPU)?)?;
        replica.backward(&loss, LocalLoss::MeanOf(1.0), &mut gradients)?;
        gradients.step(&mut optimiser)
    };
    step()?;
    assert_refused(step(), &["the ranks differ", "in 0.weight before step 2"]);
    Ok(())
}
