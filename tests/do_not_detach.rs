//! Programs that set `CANDLE_GRAD_DO_NOT_DETACH`. They have a process of their own, because candle reads it once.

mod common;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor, Var};
use candle_layers::functional::{add, cat, mul, narrow, reshape, transpose};
use candle_layers::*;
use common::table::all_ops;
use common::*;

type Derivative = fn(&Tensor, &Tensor) -> Result<Tensor>;

/// Each gives the gradient of the sum, as a tensor that can be differentiated again.
const WAYS: [(&str, Derivative); 3] = [
    ("loss.backward()", |y, x| y.backward()?.remove(x).context("no gradient")),
    ("autograd::backward", |y, x| autograd::backward(y)?.remove(x).context("no gradient")),
    ("autograd::grad", |y, x| Ok(autograd::grad(y, [x])?[0].clone())),
];

fn set_the_variable() {
    static SET: std::sync::Once = std::sync::Once::new();
    // SAFETY: each test starts here, so no other thread is reading the environment yet.
    SET.call_once(|| unsafe { std::env::set_var("CANDLE_GRAD_DO_NOT_DETACH", "1") });
}

#[test]
fn every_op_has_a_second_derivative_among_candles_own() -> Result<()> {
    set_the_variable();
    for op in all_ops() {
        let inputs = op.inputs.iter().zip(0..).map(|(input, seed)| random(input.shape(&[2, 3, 4]), seed));
        let inputs: Vec<Tensor> = inputs.map(|input| input.to_dtype(DType::F64)).collect::<Result<_, _>>()?;
        for (name, derivative) in WAYS {
            let slope = |x: &Tensor| {
                let x = if x.is_variable() { x.clone() } else { Var::from_tensor(x)?.into_inner() };
                let y = (op.run)(&[&[x.sin()?], &inputs[1..]].concat())?;
                // The square makes the gradient that enters the backward pass depend on x too.
                derivative(&(y + 0.5)?.sqr()?, &x).map_err(candle_core::Error::msg)
            };
            check_gradient(&slope, &inputs[0]).with_context(|| format!("{}, {name}", op.name))?;
        }
    }
    Ok(())
}

#[test]
fn sums_views_and_recomputation_have_second_derivatives() -> Result<()> {
    set_the_variable();
    for (name, derivative) in WAYS {
        let x = Var::new(&[1f32, 2.0, 3.0, 4.0], &Device::Cpu)?;
        let cubes = autograd::recompute([&x], |[x]| mul(&x.sqr()?, x))?;
        // The first column of [[a³, b³], [c³, d³]], and then all four again with x added.
        let column = narrow(&transpose(&reshape(&cubes, (2, 2))?, 0, 1)?, 0, 0, 1)?;
        let slope = derivative(&cat(&[reshape(&column, 2)?, add(&cubes, &x)?], 0)?, &x)?;
        assert_eq!(values(&slope), [7.0, 13.0, 55.0, 49.0], "{name}");
        assert_eq!(values(&derivative(&slope, &x)?), [12.0, 12.0, 36.0, 24.0], "{name}");
    }
    Ok(())
}

#[test]
fn a_broadcast_in_a_half_type_is_summed_in_f32() -> Result<()> {
    set_the_variable();
    let one = Var::ones(1, DType::BF16, &Device::Cpu)?;
    let many = Tensor::ones(1024, DType::BF16, &Device::Cpu)?;
    for (name, derivative) in WAYS {
        for op in [add, mul] {
            assert_eq!(values(&derivative(&op(&many, &one)?, &one)?), [1024.0], "{name}");
        }
    }
    Ok(())
}

#[test]
fn an_optimisers_own_pass_records_nothing() -> Result<()> {
    set_the_variable();
    let x = Var::new(&[0f32], &Device::Cpu)?;
    let loss = tanh(&(x.as_tensor() * 2.0)?, Default::default())?.exp()?;
    let gradient = testing::backward_retaining_graph(&loss)?.remove(&x).context("no gradient")?;
    assert_eq!((values(&gradient), gradient.track_op()), (vec![2.0], false));
    Ok(())
}
