//! `autograd::grad`: what it takes, what it walks, and what it refuses.

use anyhow::{Context, Result};
use candle_core::{D, DType, Module, Tensor};
use candle_layers::autograd::{backward, grad, grad_many, no_grad, recompute};
use candle_layers::functional::{add, cat, mul, narrow, reshape};
use candle_layers::*;

use crate::buffers::{COUNTED, count};
use crate::common::*;
use crate::{CPU, PASSES, derivative, gradient, linear, random_variable, tanh, variable};

fn numbers(values: &[f32]) -> Tensor {
    variable(&Tensor::new(values, CPU).unwrap())
}

fn cube(x: &Tensor) -> candle_core::Result<Tensor> {
    mul(&mul(x, x)?, x)
}

/// Holds every parameter's gradient, under each pass, to the answers stored under `name`.
fn check_against_pytorch(name: &str, model: &Sequential, loss: impl Fn() -> Result<Tensor>) -> Result<()> {
    for (_, pass) in PASSES {
        let loss = loss()?;
        check_close(&values(&loss), &values(&answer(&format!("{name}/loss"))), 1e-5, 0.0)?;
        let gradients = pass(&loss)?;
        for (path, parameter) in model.named_parameters() {
            let expected = values(&answer(&format!("{name}/{path}")));
            check_close(&gradient(&gradients, &parameter)?, &expected, 0.0, 1e-4 * largest(&expected) + 1e-7)
                .context(path)?;
        }
    }
    Ok(())
}

fn network(name: &str, device: &candle_core::Device) -> Result<Sequential> {
    let configs: serde_json::Value = serde_json::from_str(include_str!("../data/second-order.json"))?;
    let config: ModelConfig = serde_json::from_value(configs[name].clone())?;
    Ok(config.build(DType::F32, device, &mut Generator::new(8))?)
}

#[test]
fn a_critic_with_a_gradient_penalty_matches_pytorch() -> Result<()> {
    for device in devices() {
        let critic = network("critic", &device)?;
        let [real, fake] = [1, 2].map(|seed| place(&vision::pattern((4, 3, 8, 8), seed), &device, DType::F32));
        check_against_pytorch("critic", &critic, || {
            let between = variable(&((&real * 0.25)? + (&fake * 0.75)?)?);
            let [slopes] = grad(&critic.forward(&between)?, [&between])?;
            let penalty = (slopes.flatten_from(1)?.sqr()?.sum(D::Minus1)?.sqrt()? - 1.0)?.sqr()?.mean_all()?;
            let distance = (critic.forward(&fake)? - critic.forward(&real)?)?.mean_all()?;
            Ok((distance + (penalty * 10.0)?)?)
        })?;
    }
    Ok(())
}

#[test]
fn a_physics_informed_network_matches_pytorch() -> Result<()> {
    for device in devices() {
        let network = network("burgers", &device)?;
        let [x, t] = [1, 2].map(|seed| variable(&place(&vision::pattern((16, 1), seed), &device, DType::F32)));
        check_against_pytorch("burgers", &network, || {
            let u = network.forward(&cat(&[&x, &t], 1)?)?;
            let [u_x, u_t] = grad(&u, [&x, &t])?;
            let [u_xx] = grad(&u_x, [&x])?;
            Ok(((u_t + (u * u_x)?)? - (u_xx * 0.5)?)?.sqr()?.mean_all()?)
        })?;
    }
    Ok(())
}

#[test]
fn a_hessian_vector_product_takes_all_of_a_models_parameters() -> Result<()> {
    let layer = Linear::new(variable(&Tensor::new(&[[2f32]], CPU)?), Some(numbers(&[1.0])));
    // (3w + b)² has the Hessian [[18, 6], [6, 2]].
    let loss = loss::mse_loss(&layer.forward(&Tensor::new(&[3f32], CPU)?)?, &Tensor::new(&[0f32], CPU)?)?;
    let slopes = grad_many(&loss, &layer.parameters())?;
    let products = grad_many(&add(&slopes[0], &slopes[1])?, &layer.parameters())?;
    assert_eq!(Vec::from_iter(products.iter().flat_map(values)), [24.0, 8.0]);
    Ok(())
}

#[test]
fn an_input_may_be_any_tracked_tensor() -> Result<()> {
    let x = numbers(&[1.0, 2.0]);
    for doubled in [add(&x, &x)?, (&x * 2.0)?] {
        let [by_doubled] = grad(&cube(&doubled)?, [&doubled])?;
        assert_eq!(values(&by_doubled), [12.0, 48.0]);
        assert_eq!(values(&derivative(&by_doubled, &doubled)?), [12.0, 24.0]);
        assert_eq!(gradient(&backward(&by_doubled)?, &x)?, [24.0, 48.0]);
    }
    // One input lies on the way to another, and one is asked for twice.
    let square = mul(&x, &x)?;
    let gradients = grad(&mul(&square, &x)?, [&square, &x, &x])?;
    assert_eq!(gradients.map(|gradient| values(&gradient)), [[1.0, 2.0], [3.0, 12.0], [3.0, 12.0]]);
    assert_eq!(values(&derivative(&x, &x)?), [1.0, 1.0]);
    Ok(())
}

#[test]
fn an_input_that_candle_made_of_another_input_is_right_or_refused() -> Result<()> {
    let x = numbers(&[3.0, 4.0]);
    let first = x.narrow(0, 0, 1)?;
    assert_eq!(
        grad(&mul(&first, &first)?, [&x, &first])?.map(|gradient| values(&gradient)),
        [vec![6.0, 0.0], vec![6.0]]
    );
    assert_refused(grad(&cube(&first.unsqueeze(0)?)?, [&x, &first]), &["input 1 is a view", "later view"]);
    let doubled = (&x * 2.0)?;
    assert_refused(grad(&mul(&doubled, &x)?, [&x, &doubled]), &["input 1", "make that input a `Var`"]);
    Ok(())
}

#[test]
fn a_recomputed_block_may_have_a_tied_weight() -> Result<()> {
    let weight = variable(&Tensor::new(&[[1f32], [2.0]], CPU)?);
    let tied = Linear::new(weight.t()?, None);
    let x = numbers(&[3.0, 4.0]);
    let [slope, by_weight] = grad(&recompute([&x], move |[x]| tied.forward(x))?, [&x, &weight])?;
    assert_eq!([values(&slope), values(&by_weight)], [[1.0, 2.0], [3.0, 4.0]]);
    assert_eq!(gradient(&backward(&mul(&slope, &slope)?)?, &weight)?, [2.0, 4.0]);
    Ok(())
}

#[test]
fn a_penalty_gives_zeros_to_what_only_a_kink_depends_on() -> Result<()> {
    let [x, bias] = [numbers(&[-1.0, 2.0]), numbers(&[0.5])];
    for (_, pass) in PASSES {
        let y = cube(&numbers(&[2.0]))?;
        let slope = derivative(&mul(&relu(&add(&x, &bias)?, Default::default())?, &y)?, &x)?;
        assert_eq!(gradient(&pass(&slope.sqr()?)?, &bias)?, [0.0]);
    }
    Ok(())
}

#[test]
fn a_view_gets_the_gradient_of_its_own_uses() -> Result<()> {
    let whole = add(&numbers(&[1.0, 2.0, 3.0]), &Tensor::zeros(3, DType::F32, CPU)?)?;
    let first = narrow(&whole, 0, 0, 1)?;
    let rest = narrow(&whole, 0, 1, 2)?;
    let y = cat(&[cube(&first)?, rest, whole.clone()], 0)?;
    assert_eq!(grad(&y, [&first, &whole])?.map(|gradient| values(&gradient)), [vec![3.0], vec![4.0, 2.0, 2.0]]);
    assert_refused(grad(&tanh(&reshape(&first, (1, 1))?)?, [&first]), &["input 0 is a view", "later view"]);
    Ok(())
}

#[test]
fn candles_views_have_every_derivative() -> Result<()> {
    let x = numbers(&[1.0, 2.0, 3.0, 4.0]);
    let view = |x: &Tensor| x.reshape((2, 2))?.t()?.narrow(0, 1, 1)?.unsqueeze(0)?.broadcast_as((3, 1, 2));
    for y in [cube(&view(&x)?)?, view(&cube(&x)?)?] {
        let slope = derivative(&y, &x)?;
        assert_eq!(values(&slope), [0.0, 36.0, 0.0, 144.0]);
        assert_eq!(values(&derivative(&slope, &x)?), [0.0, 36.0, 0.0, 72.0]);
    }
    Ok(())
}

#[test]
fn a_gradient_through_another_op_of_candles_is_right_and_refuses_to_be_differentiated() -> Result<()> {
    let x = numbers(&[1.0, 2.0]);
    let inside = recompute([&x], |[x]| mul(&x.sqr()?, x))?;
    for y in [mul(&x.sqr()?, &x)?, cube(&x)?.sum_all()?, inside] {
        let slope = derivative(&y, &x)?;
        assert_eq!(values(&slope), [3.0, 12.0]);
        assert_refused(derivative(&slope, &x), &["one of candle's own ops", "`.chain()`"]);
        for (_, pass) in PASSES {
            assert_refused(pass(&add(&slope, &x)?), &["one of candle's own ops"]);
        }
    }
    let hidden = x.sqr()?;
    assert_refused(grad(&hidden.exp()?, [&hidden]), &["input 0", "make that input a `Var`"]);
    Ok(())
}

#[test]
fn candles_ops_off_the_path_do_no_harm() -> Result<()> {
    let x = numbers(&[1.0, 2.0]);
    let weight = numbers(&[3.0]);
    let slope = derivative(&mul(&cube(&x)?, &weight.sqr()?)?, &x)?;
    assert_eq!(values(&derivative(&slope, &x)?), [54.0, 108.0]);
    assert_eq!(gradient(&backward(&slope)?, &weight)?, [90.0]);
    Ok(())
}

#[test]
fn a_constant_gradient_has_a_gradient_of_zero() -> Result<()> {
    let x = numbers(&[-1.0, 2.0]);
    for y in [add(&x, &x)?, relu(&x, Default::default())?] {
        let second = derivative(&derivative(&y, &x)?, &x)?;
        assert_eq!((values(&second), second.track_op()), (vec![0.0; 2], true));
    }
    Ok(())
}

#[test]
fn an_input_that_can_have_no_gradient_is_an_error() -> Result<()> {
    let [x, other] = [0, 1].map(|seed| random_variable(2, seed));
    assert_refused(grad(&tanh(&x)?, [&x, &other]), &["doesn't depend on input 1"]);
    assert_refused(grad(&tanh(&x)?.exp()?, [&x, &other]), &["doesn't depend on input 1"]);
    assert_refused(grad(&no_grad(|| tanh(&x))?, [&x]), &["doesn't depend on input 0", "no_grad"]);
    assert_refused(grad(&tanh(&x)?, [&x.detach()]), &["input 0", "Var"]);
    Ok(())
}

#[test]
fn under_no_grad_the_gradients_are_plain() -> Result<()> {
    let x = numbers(&[2.0]);
    let y = cube(&x)?;
    let [slope] = no_grad(|| grad(&y, [&x]))?;
    assert_eq!((values(&slope), slope.track_op()), (vec![12.0], false));

    // candle would record its sum there, and we not the cube.
    let mixed = || cube(&x)? + &x;
    assert_refused(no_grad(|| grad(&mixed()?, [&x])), &["made under `no_grad`"]);
    assert_refused(no_grad(|| backward(&mixed()?)), &["made under `no_grad`"]);
    Ok(())
}

#[test]
fn it_runs_only_what_leads_to_its_inputs() -> Result<()> {
    // A pass through an op that has been freed is an error.
    let [x, other] = [0, 1].map(|seed| random_variable(2, seed));
    let [earlier, beside] = [tanh(&x)?, tanh(&other)?];
    backward(&add(&earlier, &beside)?)?;
    assert_eq!(values(&derivative(&mul(&earlier, &beside)?, &earlier)?), values(&beside));

    let layer = linear(COUNTED.1, COUNTED.0, 0);
    let x = random_variable((2, COUNTED.1), 0);
    let y = layer.forward(&x)?;
    assert_eq!(count(|| grad(&y, [&x]).unwrap()).1.made, 0, "the weight's gradient");
    Ok(())
}

#[test]
fn a_recomputed_block_has_the_derivatives_of_a_plain_one() -> Result<()> {
    let results = |is_recomputed: bool| -> Result<Vec<f64>> {
        let block = Sequential::new().with(linear(3, 3, 0)).with(Dropout::default().with_seed(1)).with(Tanh::default());
        let weight = &block.parameters()[0];
        let held = block.clone();
        // The weight comes in as an input too, and the last output is not used.
        let function = move |[x, weight]: [&Tensor; 2]| Ok([mul(&held.forward(x)?, weight)?, cube(x)?]);
        let x = random_variable((3, 3), 0);
        let inputs = [&tanh(&x)?, weight];
        let [y, _] = if is_recomputed { recompute(inputs, function)? } else { function(inputs)? };
        let [by_x, by_weight] = grad(&mul(&y, &y)?, [&x, weight])?;
        let gradients = backward(&mul(&derivative(&by_x, &x)?, &by_weight)?)?;
        Ok([values(&by_x), values(&by_weight), gradient(&gradients, &x)?, gradient(&gradients, weight)?].concat())
    };
    check_close(&results(true)?, &results(false)?, 1e-5, 1e-6)
}
