//! Optimisers whose model has gone on to other tensors.

use anyhow::Result;
use candle_core::DType;
use candle_layers::optim::*;
use candle_layers::*;
use serde_json::json;

use super::{gradients_of, parse};
use crate::common::*;
use crate::{CPU, snapshot};

fn two_layers() -> Result<Sequential> {
    let linear = json!({"type": "linear", "in_features": 2, "out_features": 2});
    Ok(parse::<ModelConfig>(json!({"layers": [linear, linear]})).build(DType::F32, CPU, &mut Generator::new(0))?)
}

fn accumulated(model: &Sequential) -> Result<Accumulator> {
    let mut gradients = Accumulator::new(model);
    gradients.add(&gradients_of(model, 1.0)?)?;
    Ok(gradients)
}

fn momentum() -> OptimizerConfig {
    OptimizerConfig::new(SGDOptions::default().lr(0.25).momentum(0.5))
}

#[test]
fn a_step_names_the_parameters_that_were_replaced() -> Result<()> {
    type Change = fn(&mut Sequential) -> candle_core::Result<()>;
    let changes: [(Change, &str); 4] = [
        (|model| model.freeze("").and_then(|()| model.unfreeze("")), "0.weight, 0.bias, 1.weight, 1.bias"),
        (|model| model.freeze("1.bias").and_then(|()| model.unfreeze("1")), "train 1.bias,"),
        (|model| model.to_dtype(DType::F64).and_then(|()| model.to_dtype(DType::F32)), "0.weight"),
        (|model| model.get_mut(1).unwrap().to_dtype(DType::F64), "train 1.weight, 1.bias,"),
    ];
    for (change, names) in changes {
        let mut model = two_layers()?;
        let mut adamw = AdamW::new_lr(model.trainable_variables(), 0.1)?;
        let mut any = momentum().build(&model)?;
        change(&mut model)?;
        let before = snapshot(&model);
        assert_refused(any.step(&gradients_of(&model, 1.0)?), &[names]);
        assert_refused(accumulated(&model)?.step(&mut adamw), &[names]);
        assert_refused(adamw.step(&gradients_of(&model, 1.0)?), &["bias", "make the optimiser again"]);
        assert_eq!(snapshot(&model), before);
    }
    Ok(())
}

#[test]
fn freezing_copying_and_sharing_out_are_no_faults() -> Result<()> {
    let mut model = two_layers()?;
    let variables = model.trainable_variables();
    let mut first = AdamW::new_lr(variables[..2].into(), 0.1)?;
    let mut second = AdamW::new_lr(variables[2..].into(), 0.1)?;
    accumulated(&model)?.step(&mut first)?;
    accumulated(&model)?.step(&mut second)?;

    model.inference_copy()?;
    model.clone().to_dtype(DType::F16)?;
    first.step(&gradients_of(&model.deep_clone()?, 1.0)?)?;
    model.freeze("0.bias")?;
    let before = snapshot(&model);
    accumulated(&model)?.step(&mut first)?;
    let has_moved = before.iter().zip(snapshot(&model)).map(|(before, after)| *before != after);
    assert_eq!(Vec::from_iter(has_moved), [true, false, false, false]);
    Ok(())
}

#[test]
fn an_optimiser_that_is_rebuilt_after_an_unfreeze_keeps_its_state() -> Result<()> {
    let mut model = two_layers()?;
    let start = snapshot(&model);
    model.freeze("0")?;
    let mut optimiser = momentum().build(&model)?;
    optimiser.step(&gradients_of(&model, 1.0)?)?;
    model.unfreeze("")?;
    assert_refused(optimiser.step(&gradients_of(&model, 1.0)?), &["0.weight, 0.bias,", "unfrozen"]);

    model.to_dtype(DType::F64)?;
    optimiser = momentum().rebuild(&model, &optimiser)?;
    optimiser.step(&gradients_of(&model, 1.0)?)?;
    let moves = start.iter().zip(snapshot(&model)).map(|((_, start), (_, end))| start[0] - end[0]);
    check_close(&Vec::from_iter(moves), &[0.25, 0.25, 0.625, 0.625], 0.0, 1e-7)
}

#[test]
fn a_stale_accumulator_is_refused_too() -> Result<()> {
    let mut model = two_layers()?;
    model.freeze("0")?;
    let mut gradients = Accumulator::new(&model).allow_missing(true);
    model.unfreeze("0.bias")?;
    model.get_mut(1).unwrap().to_dtype(DType::F64)?;
    gradients.add(&gradients_of(&model, 1.0)?)?;
    assert_refused(gradients.step(&mut momentum().build(&model)?), &["of 0.bias, 1.weight, 1.bias were lost"]);
    Ok(())
}

#[test]
fn what_was_unfrozen_may_go_to_a_second_optimiser() -> Result<()> {
    let mut model = two_layers()?;
    model.freeze("0")?;
    let mut first = momentum().build(&model)?;
    model.unfreeze("0")?;
    let second = AdamW::new_lr(model.trainable_variables()[..2].into(), 0.1)?;
    first.step(&gradients_of(&model, 1.0)?)?;
    drop(second);
    assert_refused(first.step(&gradients_of(&model, 1.0)?), &["0.weight"]);
    Ok(())
}
