//! Ranks that differ get an error that names the difference, and can go on afterwards.

use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_layers::optim::{Accumulator, OptimizerConfig, SGDOptions};
use candle_layers::parallel::{LocalLoss, Replica, World};
use candle_layers::{Layer, Linear, ReLU, Sequential};
use serde_json::json;

use crate::common::assert_refused;
use crate::{CPU, Check, build, is_last, linear};

pub const CHECKS: &[Check] = &[
    ("models that differ", models_that_differ),
    ("a layer that changes its weights", a_layer_that_changes_its_weights),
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

/// The second layer's weight is a `view` of the first's.
fn tied(view: fn(&Tensor) -> candle_core::Result<Tensor>) -> Result<Sequential> {
    let own = usual()?.parameters();
    let first = Linear::new(own[0].clone(), Some(own[1].clone()));
    let second = Linear::new(view(&own[0])?, Some(own[3].clone()));
    Ok(Sequential::new().with(first).with(ReLU::default()).with(second))
}

fn models_that_differ(world: &World) -> Result<()> {
    let cases = [
        (build(json!([linear(2, 2), "relu", linear(2, 3)]), 0)?, ["out_features=2", "out_features=3"]),
        (build(json!([linear(2, 2), "tanh", linear(2, 2)]), 0)?, ["ReLU(", r#"Tanh() at "1""#]),
        (build(json!([linear(2, 2), "relu"]), 0)?, [r#"at "2""#, "no more layers"]),
        (changed(|model| model.freeze("2.bias"))?, ["the parameter 2.bias", "the frozen parameter 2.bias"]),
        (changed(|model| model.to_dtype(DType::BF16))?, ["0.weight, of f32 [2, 2]", "0.weight, of bf16 [2, 2]"]),
        (tied(|weight| Ok(weight.clone()))?, ["no more ties", "2.weight tied to 0.weight"]),
    ];
    for (odd, [of_rank_0, of_the_last]) in cases {
        let mut model = if is_last(world) { odd } else { usual()? };
        let phrases = ["the ranks differ", of_rank_0, &format!("rank {} has", world.size() - 1), of_the_last];
        assert_refused(Replica::new(world, &mut model), &phrases);
    }
    let mut model = if is_last(world) { tied(Tensor::t)? } else { tied(|weight| Ok(weight.clone()))? };
    assert_refused(Replica::new(world, &mut model), &["2.weight tied to", "strides [2, 1]", "strides [1, 2]"]);
    Ok(())
}

fn a_layer_that_changes_its_weights(world: &World) -> Result<()> {
    let embedding = json!({"type": "embedding", "num_embeddings": 4, "embedding_dim": 2, "max_norm": 1.0});
    let mut model = build(json!([embedding]), 0)?;
    assert_refused(Replica::new(world, &mut model), &[r#"Embedding at "0""#, "max_norm"]);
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

    let cause = if world.rank() == 0 { "within `on_rank_0`" } else { "rank 0 failed" };
    assert_refused(world.on_rank_0(|| world.sum([1.0])), &[cause]);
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
