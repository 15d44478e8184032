//! Optimisers whose model has gone on to other tensors.

use anyhow::Result;
use candle_core::{DType, Tensor, Var};
use candle_layers::optim::*;
use candle_layers::*;
use candle_nn::{VarBuilder, VarMap};
use serde_json::json;

use super::{gradients_of, parse};
use crate::common::*;
use crate::{CPU, Snapshot, snapshot};

fn two_layers() -> Result<Sequential> {
    let linear = json!({"type": "linear", "in_features": 2, "out_features": 2});
    Ok(parse::<ModelConfig>(json!({"layers": [linear, linear]})).build(DType::F32, CPU, &mut Generator::new(0))?)
}

fn momentum() -> OptimizerConfig {
    OptimizerConfig::new(SGDOptions::default().lr(0.25).momentum(0.5))
}

fn loss_of(model: &Sequential) -> Result<Tensor> {
    let y = model.forward(&Tensor::ones((1, 2), model.parameters()[0].dtype(), CPU)?)?;
    Ok(y.sum_all()?)
}

fn head(model: &mut Sequential) -> &mut Linear {
    model.get_mut(1).unwrap().downcast_mut().unwrap()
}

#[test]
fn a_step_names_the_parameters_that_no_optimiser_holds() -> Result<()> {
    type Change = fn(&mut Sequential) -> candle_core::Result<()>;
    let changes: [(Change, &str); 6] = [
        (
            |model| lora::attach(model, &lora::LoraOptions::new(["1"]), &mut Generator::new(0)),
            "1.lora_A.weight, 1.lora_B",
        ),
        (|model| model.unfreeze("0"), "on 0.bias,"),
        (|model| model.to_dtype(DType::F64), "0.weight, 1.weight, 1.bias"),
        (
            |model| {
                LinearOptions::new(2, 3).build(DType::F32, CPU, &mut Generator::new(0)).map(|new| *head(model) = new)
            },
            "[3, 2]",
        ),
        (
            |model| Var::ones((4, 2), DType::F32, CPU).map(|new| *head(model) = Linear::new(new.into_inner(), None)),
            "[4, 2]",
        ),
        (
            |model| {
                Var::ones((5, 2), DType::F32, CPU).map(|new| model.push(candle_nn::Linear::new(new.into_inner(), None)))
            },
            "[5, 2]",
        ),
    ];
    for (change, names) in changes {
        let mut model = two_layers()?;
        model.freeze("0.bias")?;
        let mut adamw = AdamW::new_lr(model.trainable_variables(), 0.1)?;
        let mut any = momentum().build(&model)?;
        let mut older = Accumulator::new(&model);
        change(&mut model)?;
        let (before, loss) = (snapshot(&model), loss_of(&model)?);
        let phrases = [names, "make the optimiser again"];
        assert_refused(any.step(&loss.backward()?), &phrases);
        assert_refused(adamw.backward_step(&loss), &phrases);
        older.backward(&loss)?;
        assert_refused(older.step(&mut any), &phrases);
        let mut newer = Accumulator::new(&model);
        newer.backward(&loss)?;
        assert_refused(newer.step(&mut adamw), &["make the optimiser again"]);
        assert_eq!(snapshot(&model), before);
    }
    Ok(())
}

#[test]
fn a_tensor_that_was_replaced_by_hand_is_found_out() -> Result<()> {
    #[derive(Clone)]
    struct Scaled {
        inner: Sequential,
        scale: Tensor,
    }
    impl_layer!(Scaled { inner, scale });

    let new_scale = || Var::new(2f32, CPU).map(Var::into_inner);
    let mut model = Scaled { inner: two_layers()?, scale: new_scale()? };
    let mut optimiser = momentum().build(&model)?;
    model.scale = new_scale()?;
    assert_refused(optimiser.backward_step(&(loss_of(&model.inner)? * &model.scale)?), &["replaced or dropped scale"]);
    Ok(())
}

fn has_moved(before: &Snapshot, model: &Sequential) -> Vec<bool> {
    before.iter().zip(snapshot(model)).map(|(before, after)| *before != after).collect()
}

#[test]
fn freezing_and_unfreezing_keep_the_optimiser_working() -> Result<()> {
    let mut model = two_layers()?;
    let mut optimiser = momentum().build(&model)?;
    let mut of_candle = candle_nn::SGD::new(model.trainable_variables(), 0.1)?;
    model.freeze("0")?;
    let before = snapshot(&model);
    optimiser.backward_step(&loss_of(&model)?)?;
    assert_eq!(has_moved(&before, &model), [false, false, true, true]);

    model.unfreeze("")?;
    let before = snapshot(&model);
    optimiser.backward_step(&loss_of(&model)?)?;
    assert_eq!(has_moved(&before, &model), [true; 4]);
    let before = snapshot(&model);
    of_candle.backward_step(&loss_of(&model)?)?;
    assert_eq!(has_moved(&before, &model), [true; 4]);
    Ok(())
}

#[test]
fn a_weight_that_was_frozen_after_its_backward_pass_is_not_moved() -> Result<()> {
    let mut model = two_layers()?;
    let mut optimiser = momentum().build(&model)?;
    let gradients = loss_of(&model)?.backward()?;
    let loss = loss_of(&model)?;
    let mut accumulator = Accumulator::new(&model);
    accumulator.add(&gradients)?;
    model.freeze("0.bias")?;
    accumulator.clip_norm(0.1)?;
    for step in [optimiser.step(&gradients), optimiser.backward_step(&loss), accumulator.step(&mut optimiser)] {
        assert_refused(step, &["frozen 0.bias since"]);
    }
    model.unfreeze("")?;
    model.inference_copy()?;
    optimiser.step(&gradients)?;

    model.clone().freeze("")?;
    model.clone().to_dtype(DType::F16)?;
    Ok(optimiser.backward_step(&loss_of(&model)?)?)
}

#[test]
fn a_weight_that_was_frozen_after_its_forward_pass_is_not_moved() -> Result<()> {
    let mut model = two_layers()?;
    let mut optimiser = momentum().build(&model)?;
    let y = model.forward(&Tensor::ones((1, 2), DType::F32, CPU)?)?;
    let clone = model.clone();
    model.freeze("0.bias")?;
    let loss = y.sum_all()?;
    for step in
        [optimiser.step(&loss.backward()?), optimiser.backward_step(&loss), optimiser.step(&autograd::backward(&y)?)]
    {
        assert_refused(step, &["frozen 0.bias since"]);
    }

    for (trained, is_frozen) in [(&model, true), (&clone, false)] {
        let before = snapshot(&model);
        optimiser.step(&loss_of(trained)?.backward()?)?;
        assert_eq!(has_moved(&before, &model), [true, !is_frozen, true, true]);
    }
    Ok(())
}

#[test]
fn the_two_optimisers_of_a_gan_are_no_fault() -> Result<()> {
    let (generator, mut critic) = (two_layers()?, two_layers()?);
    let mut of_generator = momentum().build(&generator)?;
    let mut of_critic = AdamW::new_lr(critic.trainable_variables(), 0.1)?;
    // An input that has a gradient is no parameter.
    let noise = Var::ones((1, 2), DType::F32, CPU)?;
    let score = |critic: &Sequential| critic.forward(&generator.forward(&noise)?)?.sum_all();
    for is_frozen in [false, true, false] {
        let before = [snapshot(&generator), snapshot(&critic)];
        of_critic.backward_step(&score(&critic)?)?;
        if is_frozen {
            critic.freeze("")?;
        }
        let mut gradients = Accumulator::new(&generator);
        gradients.backward(&score(&critic)?)?;
        gradients.step(&mut of_generator)?;
        critic.unfreeze("")?;
        assert_eq!([has_moved(&before[0], &generator), has_moved(&before[1], &critic)], [[true; 4]; 2]);
    }

    drop(of_critic);
    assert_refused(of_generator.backward_step(&score(&critic)?), &["no optimiser holds", "`ignore`"]);
    of_generator.ignore(critic.trainable_variables());
    let before = snapshot(&critic);
    momentum().rebuild(&generator, &{ of_generator })?.backward_step(&score(&critic)?)?;
    assert_eq!(snapshot(&critic), before);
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
    assert_refused(optimiser.step(&gradients_of(&model, 1.0)?), &["0.weight, 0.bias,", "unfreezing"]);

    model.to_dtype(DType::F64)?;
    optimiser = momentum().rebuild(&model, &optimiser)?;
    optimiser.step(&gradients_of(&model, 1.0)?)?;
    let moves = start.iter().zip(snapshot(&model)).map(|((_, start), (_, end))| start[0] - end[0]);
    check_close(&Vec::from_iter(moves), &[0.25, 0.25, 0.625, 0.625], 0.0, 1e-7)
}

#[test]
fn a_stale_accumulator_is_refused_too() -> Result<()> {
    let mut model = two_layers()?;
    let _so_that_they_come_back = model.trainable_variables();
    model.freeze("0")?;
    let mut gradients = Accumulator::new(&model).allow_missing(true);
    model.unfreeze("0.bias")?;
    model.get_mut(1).unwrap().to_dtype(DType::F64)?;
    gradients.add(&gradients_of(&model, 1.0)?)?;
    let lost = ["of 0.bias, 1.weight, 1.bias were lost"];
    assert_refused(gradients.step(&mut momentum().build(&model)?), &lost);
    assert_refused(gradients.step(&mut candle_nn::SGD::new(model.trainable_variables(), 0.1)?), &lost);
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

#[test]
fn a_layer_that_joins_a_var_map_later_is_found_out() -> Result<()> {
    let map = VarMap::new();
    let linear = |name| candle_nn::linear(2, 2, VarBuilder::from_varmap(&map, DType::F32, CPU).pp(name));
    let body = linear("body")?;
    let mut optimiser = momentum().build(&map)?;
    let y = Tensor::ones((1, 2), DType::F32, CPU)?.apply(&body)?.apply(&linear("head")?)?;
    assert_refused(optimiser.backward_step(&y), &["head.weight, head.bias", "no optimiser holds"]);
    Ok(())
}

#[test]
fn a_buffer_that_is_a_variable_is_no_fault() -> Result<()> {
    let map = VarMap::new();
    let norm = BatchNorm1dOptions::new(2).build_from(VarBuilder::from_varmap(&map, DType::F32, CPU))?;
    let mut optimiser = AdamW::new_lr(map.all_vars(), 0.1)?;
    drop(map);
    optimiser.backward_step(&norm.forward(&random((4, 2), 0))?)?;

    let mut model = Container::new();
    model.register_parameter("weight", &random(2, 0))?;
    model.register_buffer("mean", &Var::from_tensor(&random(2, 1))?.into_inner())?;
    model.to_dtype(DType::F64)?;
    let model = model.deep_clone()?;
    Ok(momentum().build(&model)?.backward_step(&(&model.parameters()[0] * &model.buffers()[0])?)?)
}
