//! Users' own formulas, and the gradient checker.

use anyhow::Result;
use candle_core::{DType, Module, Tensor};
use candle_layers::*;

use crate::CPU;
use crate::common::table::Medley;
use crate::common::*;

macro_rules! formula {
    ($name:ident, |$x:ident| $value:expr $(, |$grad:ident| $backward:expr)?) => {
        struct $name;

        impl Formula for $name {
            const NAME: &str = stringify!($name);
            const OPTIONS: [&str; 0] = [];

            #[inline(always)]
            fn value<R: Real>($x: R, _: [R; 0]) -> R {
                $value
            }

            $(fn backward<R: Real>(_: R, $grad: R, _: [R; 0]) -> R {
                $backward
            })?
        }
    };
}

#[test]
fn every_primitive_has_the_right_derivative() -> Result<()> {
    let x = (random(40, 0) * 2.0)?;
    check_gradient(&Custom::new(Medley, [1.5])?, &x)?;
    let exact = |x: f64| {
        (0.5 * x).sin() * x.cos()
            + (x * x + 1.0).sqrt().ln()
            + table::soft(x).ln_1p() / (x.exp() + table::logistic(x) + 1.0)
            - x.tanh() * libm::erfc(x)
            + (x * 0.25).exp_m1()
    };
    for device in devices() {
        let y = Custom::new(Medley, [0.5])?.forward(&x.to_device(&device)?)?;
        check_close(&values(&y), &Vec::from_iter(values(&x).into_iter().map(exact)), 1e-6, 1e-6)?;
    }
    Ok(())
}

#[test]
fn duals_keep_the_tails_and_the_kinks() -> Result<()> {
    formula!(OwnSigmoid, |x| x.sigmoid());
    formula!(OwnSoftplus, |x| x.softplus());
    formula!(OwnTanh, |x| x.tanh());
    formula!(Root, |x| x.max(0.0).sqrt());
    formula!(OwnAbs, |x| x.abs() * 2.0);
    let slopes = |layer: Custom, x: &[f64]| -> Result<Vec<f64>> {
        let one = vector(&[1.0], CPU, DType::F32);
        Ok(values(&through_autograd(|x| layer.forward(&x[0]), &[vector(x, CPU, DType::F32)], &one)?[1]))
    };
    check_close(&slopes(Custom::new(OwnSigmoid, [])?, &[0.0, 30.0, -200.0])?, &[0.25, (-30f64).exp(), 0.0], 1e-6, 0.0)?;
    check_close(&slopes(Custom::new(OwnSoftplus, [])?, &[0.0, 200.0, -30.0])?, &[0.5, 1.0, (-30f64).exp()], 1e-6, 0.0)?;
    check_close(&slopes(Custom::new(OwnTanh, [])?, &[0.0, 20.0])?, &[1.0, 20f64.cosh().powi(-2)], 1e-6, 0.0)?;
    assert_eq!(slopes(Custom::new(Root, [])?, &[-1.0, 4.0])?, [0.0, 0.25]);
    assert_eq!(slopes(Custom::new(OwnAbs, [])?, &[0.0, f64::NEG_INFINITY])?, [0.0, -2.0]);
    Ok(())
}

#[test]
fn the_checker_finds_a_wrong_or_missing_backward() -> Result<()> {
    formula!(Wrong, |x| x * x, |grad| grad * 2.0);
    let x = vector(&[1.0, 3.0], CPU, DType::F32);
    assert_refused(check_gradient(&Custom::new(Wrong, [])?, &x), &["element 1", "x = 3"]);
    assert_refused(check_gradient(&candle_nn::ops::softmax_last_dim, &x), &["no gradient"]);
    Ok(check_gradient(&Softmax::default(), &x)?)
}

#[test]
fn a_panic_in_a_formula_is_an_error_and_breaks_nothing() -> Result<()> {
    formula!(Panicky, |_x| panic!("on purpose"));
    for device in devices() {
        for count in [3, 33, 200_000] {
            let x = Tensor::ones(count, DType::F32, &device)?;
            assert_refused(Custom::new(Panicky, [])?.forward(&x), &["Panicky", "on purpose"]);
            assert_eq!(values(&ReLU::default().forward(&(&x + &x)?)?), vec![2.0; count]);
        }
    }
    Ok(())
}

#[test]
fn a_custom_module_is_a_layer_like_any_other() -> Result<()> {
    formula!(Doubled, |x| x * x.sigmoid() * 2.0);
    let layer = Custom::new(Doubled, [])?.inplace(true);
    assert_eq!(layer.to_string(), "Doubled(inplace=true)");
    check_close(&[layer.gain()?], &[1.6765 / 2.0], 1e-4, 0.0)?;
    let x = vector(&[100.0], CPU, DType::BF16);
    assert_eq!(values(&Sequential::new().with(layer).forward(&x)?), [200.0]);
    assert_refused(Custom::new(Medley, [f64::NAN]), &["Medley", "a:", "NaN"]);
    Ok(())
}
