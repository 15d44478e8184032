//! The ranks together give the answer of one process on the whole batch.

use std::ops::Range;

use anyhow::{Result, ensure};
use candle_core::{DType, IndexOp, Module, Tensor};
use candle_layers::loss::{CrossEntropyOptions, Reduction, cross_entropy, cross_entropy_with};
use candle_layers::optim::{Accumulator, AdamWOptions, AnyOptimizer, GradScaler, OptimizerConfig, SGDOptions};
use candle_layers::parallel::{LocalLoss, Replica, World};
use candle_layers::*;
use serde_json::json;

use crate::common::{assert_refused, check_close, random, values};
use crate::{CPU, Check, build, check_equal_on_all_ranks, is_last, linear, state_of};

pub const CHECKS: &[Check] = &[
    ("unequal and empty shares", unequal_and_empty_shares),
    ("SyncBatchNorm sees the whole batch", sync_batch_norm_sees_the_whole_batch),
    ("micro-batches of unequal tokens", micro_batches_of_unequal_tokens),
    ("parameters that some ranks or none use", parameters_that_some_ranks_or_none_use),
    ("half gradients are averaged in f32", half_gradients_are_averaged_in_f32),
    ("an overflow on one rank is seen by all", an_overflow_on_one_rank_is_seen_by_all),
    ("a rank that counts nothing adds nothing", a_rank_that_counts_nothing_adds_nothing),
    ("a model that was cast since is refused", a_model_that_was_cast_since_is_refused),
];

const STEPS: usize = 20;
const CLASSES: usize = 5;

fn classes(count: usize, step: usize) -> Result<Tensor> {
    Ok(Tensor::from_iter((0..count).map(|index| ((index * index + step) % CLASSES) as u32), CPU)?)
}

/// Its decay shows whether a parameter was stepped at all.
fn adamw(model: &dyn Layer) -> Result<AnyOptimizer> {
    Ok(OptimizerConfig::new(AdamWOptions::default().lr(1e-2).weight_decay(0.1)).build(model)?)
}

fn finish_step(gradients: &mut Accumulator, optimiser: &mut AnyOptimizer) -> Result<()> {
    gradients.clip_norm(0.5)?;
    gradients.step(optimiser)?;
    gradients.zero_grad();
    Ok(())
}

fn compare(world: &World, what: &str, model: &dyn Layer, alone: &dyn Layer) -> Result<()> {
    check_equal_on_all_ranks(world, model)?;
    let [actual, expected] = [model, alone].map(state_of);
    let gap = actual.iter().zip(&expected).map(|(a, e)| (a - e).abs()).fold(0.0, f64::max);
    if world.rank() == 0 {
        println!("{what}: within {gap:.1e} of one process after {STEPS} steps");
    }
    check_close(&actual, &expected, 0.0, 1e-5)
}

/// With one bucket and with many, and with a stock op, which makes candle lead the pass.
fn unequal_and_empty_shares(world: &World) -> Result<()> {
    let layers = json!([linear(6, 16), {"type": "layer_norm", "normalized_shape": 16}, "gelu", linear(16, CLASSES)]);
    for (bucket_bytes, has_stock_op) in [(usize::MAX, false), (0, false), (200, true)] {
        let loss_of = |model: &Sequential, x: &Tensor, targets: &Tensor| {
            let logits = model.forward(x)?;
            cross_entropy(&if has_stock_op { (logits * 2.0)? } else { logits }, targets)
        };
        let mut alone = build(layers.clone(), 0)?;
        let mut model = build(layers.clone(), world.rank() as u64)?;
        alone.freeze("0.bias")?;
        model.freeze("0.bias")?;
        let mut replica = Replica::new(world, &mut model)?.bucket_bytes(bucket_bytes);
        let [mut own_optimiser, mut optimiser] = [adamw(&alone)?, adamw(&model)?];
        let [mut own_gradients, mut gradients] = [&alone, &model].map(|model| Accumulator::new(model));
        for step in 0..STEPS {
            let size = [7, 1, 12, 2][step % 4];
            let x = random((size, 6), step as u64);
            let targets = classes(size, step)?;
            own_gradients.backward(&loss_of(&alone, &x, &targets)?)?;
            finish_step(&mut own_gradients, &mut own_optimiser)?;

            let share = world.share(size);
            let local = LocalLoss::MeanOf(share.len() as f64);
            if share.is_empty() {
                replica.average(local, &mut gradients)?;
            } else {
                let loss = loss_of(&model, &x.i(share.clone())?, &targets.i(share)?)?;
                replica.backward(&loss, local, &mut gradients)?;
            }
            finish_step(&mut gradients, &mut optimiser)?;
        }
        compare(world, "an MLP", &model, &alone)?;
    }
    Ok(())
}

/// The shares are unequal, and on three ranks some are empty.
fn sync_batch_norm_sees_the_whole_batch(world: &World) -> Result<()> {
    let norm = json!({"type": "BatchNorm1d", "num_features": 4, "eps": 0.1});
    let layers = json!([linear(6, 4), norm, "tanh", linear(4, CLASSES)]);
    let alone = build(layers.clone(), 0)?;
    let mut model = build(layers, world.rank() as u64)?;
    parallel::convert_sync_batchnorm(&mut model)?;
    let mut replica = Replica::new(world, &mut model)?;
    let sgd = OptimizerConfig::new(SGDOptions::default().lr(0.1));
    let [mut own_optimiser, mut optimiser] = [sgd.build(&alone)?, sgd.build(&model)?];
    let [mut own_gradients, mut gradients] = [&alone, &model].map(|model| Accumulator::new(model));
    for step in 0..STEPS {
        let size = [7, 2, 12, 5][step % 4];
        let (x, targets) = (random((size, 6), step as u64), classes(size, step)?);
        own_gradients.backward(&cross_entropy(&alone.forward(&x)?, &targets)?)?;
        finish_step(&mut own_gradients, &mut own_optimiser)?;

        let share = world.share(size);
        let loss = cross_entropy(&model.forward(&x.i(share.clone())?)?, &targets.i(share.clone())?)?;
        replica.backward(&loss, LocalLoss::MeanOf(share.len() as f64), &mut gradients)?;
        finish_step(&mut gradients, &mut optimiser)?;
    }
    compare(world, "SyncBatchNorm", &model, &alone)
}

#[derive(Clone)]
struct LanguageModel {
    embed: Embedding,
    block: Sequential,
    head: Linear,
}

impl_layer!(LanguageModel { embed, block, head });

impl LanguageModel {
    fn new(seed: u64) -> Result<Self> {
        let embed = EmbeddingOptions::new(CLASSES, 8).build(DType::F32, CPU, &mut Generator::new(seed))?;
        let layer = json!({
            "type": "TransformerEncoderLayer", "d_model": 8, "nhead": 2, "dim_feedforward": 8, "dropout": 0,
            "activation": "gelu", "batch_first": true,
        });
        Ok(Self { head: Linear::new(embed.weight().clone(), None), block: build(json!([layer]), seed)?, embed })
    }

    /// The block is recomputed, and runs twice, so its gradients are whole only after its first use.
    fn loss(&self, tokens: &Tensor, targets: &Tensor, reduction: Reduction) -> Result<Tensor> {
        let block = self.block.clone();
        let x = autograd::recompute([&self.embed.forward(tokens)?], move |[x]| block.forward(x))?;
        let logits = functional::reshape(&self.head.forward(&self.block.forward(&x)?)?, ((), CLASSES))?;
        Ok(cross_entropy_with(&logits, &targets.flatten_all()?, CrossEntropyOptions::default().reduction(reduction))?)
    }
}

/// Each sequence is a micro-batch, so the ranks have unequal numbers of those too.
fn micro_batches_of_unequal_tokens(world: &World) -> Result<()> {
    const SEQUENCES: usize = 7;
    const LENGTH: usize = 6;
    let alone = LanguageModel::new(0)?;
    let mut model = LanguageModel::new(world.rank() as u64)?;
    let mut replica = Replica::new(world, &mut model)?.bucket_bytes(256);
    // The keys' bias has a gradient of only rounding errors, which Adam would blow up.
    let sgd = OptimizerConfig::new(SGDOptions::default().lr(0.1).momentum(0.9));
    let [mut own_optimiser, mut optimiser] = [sgd.build(&alone)?, sgd.build(&model)?];
    let [mut own_gradients, mut gradients] = [&alone, &model].map(|model| Accumulator::new(model));
    for step in 0..STEPS {
        let tokens = classes(SEQUENCES * LENGTH, step)?.reshape((SEQUENCES, LENGTH))?;
        let unpadded = |sequence: usize| (3 * sequence + step) % LENGTH;
        let target = |at: usize| if at % LENGTH < unpadded(at / LENGTH) { (at % CLASSES) as i64 } else { -100 };
        let targets = Tensor::from_iter((0..SEQUENCES * LENGTH).map(target), CPU)?.reshape(tokens.shape())?;
        own_gradients.backward(&alone.loss(&tokens, &targets, Reduction::Mean)?)?;
        finish_step(&mut own_gradients, &mut own_optimiser)?;

        let Range { start, end } = world.share(SEQUENCES);
        let loss_of = |at: usize| model.loss(&tokens.i(at..=at)?, &targets.i(at..=at)?, Reduction::Sum);
        for sequence in start..end - 1 {
            gradients.backward(&loss_of(sequence)?)?;
        }
        let count: usize = (start..end).map(unpadded).sum();
        replica.backward(&loss_of(end - 1)?, LocalLoss::SumOf(count as f64), &mut gradients)?;
        finish_step(&mut gradients, &mut optimiser)?;
    }
    ensure!(model.head.weight().id() == model.embed.weight().id());
    compare(world, "a tied transformer", &model, &alone)
}

/// Each rank goes through one of the experts, and the last expert is never used.
fn parameters_that_some_ranks_or_none_use(world: &World) -> Result<()> {
    let experts = |seed: usize| -> Result<Vec<Sequential>> {
        (0..world.size() + 2).map(|index| build(json!([linear(3, CLASSES)]), (10 * seed + index) as u64)).collect()
    };
    let loss_of = |model: &[Sequential], rank: usize, step: usize| -> Result<Tensor> {
        let expert = &model[(rank + step) % (world.size() + 1)];
        Ok(cross_entropy(&expert.forward(&random((4, 3), (rank + 9 * step) as u64))?, &classes(4, step)?)?)
    };
    let alone = experts(0)?;
    let mut model = experts(world.rank())?;
    let mut replica = Replica::new(world, &mut model)?.bucket_bytes(100);
    let [mut own_optimiser, mut optimiser] = [adamw(&alone)?, adamw(&model)?];
    let [mut own_gradients, mut gradients] = [&alone, &model].map(|model| Accumulator::new(model).allow_missing(true));
    for step in 0..STEPS {
        for rank in 0..world.size() {
            own_gradients.backward(&loss_of(&alone, rank, step)?)?;
        }
        own_gradients.scale(1.0 / world.size() as f64)?;
        replica.backward(&loss_of(&model, world.rank(), step)?, LocalLoss::MeanOf(4.0), &mut gradients)?;
        ensure!(gradients.missing() == own_gradients.missing() && gradients.missing().len() == 4);
        finish_step(&mut own_gradients, &mut own_optimiser)?;
        finish_step(&mut gradients, &mut optimiser)?;
    }
    compare(world, "experts", &model, &alone)
}

/// A layer with one weight, whose gradient is its input.
fn scalar_layer(dtype: DType) -> Result<Linear> {
    Ok(LinearOptions::new(1, 1).bias(false).build(dtype, CPU, &mut Generator::new(0))?)
}

fn average_of(world: &World, dtype: DType, gradient: f64, local: LocalLoss) -> Result<Accumulator> {
    let mut model = scalar_layer(dtype)?;
    let mut replica = Replica::new(world, &mut model)?;
    let mut gradients = Accumulator::new(&model);
    replica.backward(&model.forward(&Tensor::new(&[[gradient]], CPU)?.to_dtype(dtype)?)?, local, &mut gradients)?;
    Ok(gradients)
}

fn half_gradients_are_averaged_in_f32(world: &World) -> Result<()> {
    let size = world.size() as f64;
    // In f16 the sum would overflow, and in bf16 the ones would be lost.
    for (dtype, first, others) in [(DType::F16, 60000.0, 40000.0), (DType::BF16, 1024.0, 1.0), (DType::F64, 1.0, 1e-12)]
    {
        let own = if world.rank() == 0 { first } else { others };
        let gradients = average_of(world, dtype, own, LocalLoss::SumOf(1.0))?;
        let tolerance = if dtype == DType::F64 { 1e-15 } else { 3e-7 };
        let expected = (first + others * (size - 1.0)) / size;
        check_close(&values(gradients.get("weight").unwrap()), &[expected], tolerance, 0.0)?;
    }
    Ok(())
}

fn an_overflow_on_one_rank_is_seen_by_all(world: &World) -> Result<()> {
    let own = if is_last(world) { f64::INFINITY } else { 1.0 };
    let mut scaler = GradScaler::default();
    ensure!(!scaler.unscale(&mut average_of(world, DType::F16, own, LocalLoss::MeanOf(1.0))?)?);
    ensure!(scaler.current_scale() == 32768.0);
    Ok(())
}

fn a_rank_that_counts_nothing_adds_nothing(world: &World) -> Result<()> {
    let (own, count) = if is_last(world) { (f64::NAN, 0.0) } else { (3.0, 2.0) };
    ensure!(values(average_of(world, DType::F32, own, LocalLoss::MeanOf(count))?.get("weight").unwrap()) == [3.0]);
    ensure!(values(average_of(world, DType::F32, own, LocalLoss::MeanOf(0.0))?.get("weight").unwrap()) == [0.0]);
    Ok(())
}

fn a_model_that_was_cast_since_is_refused(world: &World) -> Result<()> {
    let mut model = scalar_layer(DType::F32)?;
    let mut replica = Replica::new(world, &mut model)?;
    let mut gradients = Accumulator::new(&model).allow_missing(true);
    model.to_dtype(DType::F64)?;
    replica.backward(&model.forward(&Tensor::new(&[[1f64]], CPU)?)?, LocalLoss::MeanOf(1.0), &mut gradients)?;
    assert_refused(gradients.step(&mut adamw(&model)?), &["the gradients of weight were lost"]);
    Ok(())
}
