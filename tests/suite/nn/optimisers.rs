//! `nn`'s optimisers, beside candle-nn's.

use anyhow::Result;
use candle_core::{DType, Module, Tensor, Var};
use candle_layers::nn::{self, Optimizer, ParamsAdamW};
use candle_layers::{Generator, Layer, Trainable, lora};

use crate::CPU;
use crate::common::{check_close, message, random, values};

/// The weight and the bias after three steps, of which only the weight is given to the optimiser.
fn trained<O: Optimizer>(config: O::Config) -> Result<Vec<f64>> {
    let [weight, bias] = [random((2, 3), 0), random(2, 1)].map(|tensor| Var::from_tensor(&tensor).unwrap());
    let layer = nn::Linear::new(weight.as_tensor().clone(), Some(bias.as_tensor().clone()));
    let mut optimiser = O::from_slice(&[&weight], config)?;
    for _ in 0..3 {
        optimiser.backward_step(&layer.forward(&random((4, 3), 2))?.sqr()?.mean_all()?)?;
        optimiser.set_learning_rate(optimiser.learning_rate() / 2.0);
    }
    Ok([values(&weight), values(&bias)].concat())
}

#[test]
fn steps_are_those_of_candle_nn_and_leave_out_what_was_not_given() -> Result<()> {
    check_close(&trained::<nn::SGD>(0.1)?, &trained::<candle_nn::SGD>(0.1)?, 1e-5, 0.0)?;
    let params = ParamsAdamW { lr: 0.1, weight_decay: 0.5, ..Default::default() };
    check_close(&trained::<nn::AdamW>(params.clone())?, &trained::<candle_nn::AdamW>(params)?, 1e-5, 0.0)
}

#[test]
fn two_optimisers_can_go_through_one_graph() -> Result<()> {
    let [first, second] = [2f32, 3.].map(|value| Var::new(&[value], CPU).unwrap());
    let shared = nn::Activation::Relu.forward(&first)?;
    let mut of_second = nn::SGD::empty(1.0)?;
    of_second.push(&second);
    of_second.backward_step(&(&shared + &*second)?)?;
    nn::SGD::new(vec![first.clone()], 0.5)?.backward_step(&shared)?;
    assert_eq!([values(&first), values(&of_second.into_inner()[0])], [[1.5], [2.0]]);
    Ok(())
}

#[test]
fn an_adapter_that_comes_later_is_an_error() -> Result<()> {
    let mut generator = Generator::new(0);
    let mut model = Trainable::new(DType::F32, CPU, &mut generator, |vb| nn::linear(2, 2, vb.pp("head")))?;
    let mut optimiser = nn::AdamW::new_lr(model.trainable_variables(), 0.1)?;
    lora::attach(&mut model, &lora::LoraOptions::new(["head"]), &mut generator)?;
    let loss = model.instance()?.forward(&Tensor::ones((1, 2), DType::F32, CPU)?)?;
    assert!(message(optimiser.backward_step(&loss)).contains("no gradient reached any of its variables"));
    Ok(())
}
