//! `functional`'s sums, products, views and concatenation, beside candle's own in f64.

use anyhow::{Context, Result};
use candle_core::{D, DType, Module, Tensor};
use candle_layers::functional::{add, cat, mul, narrow, reshape, transpose};
use candle_layers::{LeakyReLUOptions, autograd, leaky_relu};

use crate::common::*;
use crate::{CPU, PASSES, gradient, linear, random_variable, tanh, variable};

type Function = fn(&[Tensor]) -> candle_core::Result<Tensor>;

struct Case {
    name: &'static str,
    shapes: &'static [&'static [usize]],
    ours: Function,
    stock: Function,
}

const fn case(name: &'static str, shapes: &'static [&'static [usize]], ours: Function, stock: Function) -> Case {
    Case { name, shapes, ours, stock }
}

#[rustfmt::skip]
const CASES: &[Case] = &[
    case("add", &[&[3, 4, 5], &[3, 4, 5]], |x| add(&x[0], &x[1]), |x| &x[0] + &x[1]),
    case("add to itself", &[&[3, 5]], |x| add(&x[0], &x[0]), |x| &x[0] + &x[0]),
    case("add a bias", &[&[3, 4, 5], &[5]], |x| add(&x[0], &x[1]), |x| x[0].broadcast_add(&x[1])),
    case("add a scalar", &[&[], &[4, 5]], |x| add(&x[0], &x[1]), |x| x[0].broadcast_add(&x[1])),
    case("add both ways", &[&[3, 1, 5], &[4, 1]], |x| add(&x[0], &x[1]), |x| x[0].broadcast_add(&x[1])),
    case("mul", &[&[3, 5], &[3, 5]], |x| mul(&x[0], &x[1]), |x| &x[0] * &x[1]),
    case("square", &[&[3, 5]], |x| mul(&x[0], &x[0]), |x| x[0].sqr()),
    case("mul both ways", &[&[3, 1, 5], &[4, 1]], |x| mul(&x[0], &x[1]), |x| x[0].broadcast_mul(&x[1])),
    case("reshape", &[&[3, 4, 5]], |x| reshape(&x[0], ((), 6)), |x| x[0].reshape(((), 6))),
    case("transpose", &[&[3, 4, 5]], |x| transpose(&x[0], 0, D::Minus1), |x| x[0].transpose(0, 2)),
    case("transpose nothing", &[&[3, 4]], |x| transpose(&x[0], 1, 1), |x| Ok(x[0].clone())),
    case("narrow", &[&[3, 4, 5]], |x| narrow(&x[0], 1, 1, 2), |x| x[0].narrow(1, 1, 2)),
    case("narrow to all", &[&[3, 4]], |x| narrow(&x[0], 1, 0, 4), |x| Ok(x[0].clone())),
    case("cat", &[&[3, 1, 5], &[3, 4, 5], &[3, 2, 5]], |x| cat(x, 1), |x| Tensor::cat(x, 1)),
    case("cat twice", &[&[3, 2]], |x| cat(&[&x[0], &x[0]], D::Minus1), |x| Tensor::cat(&[&x[0], &x[0]], 1)),
    case(
        "overlapping parts",
        &[&[3, 6]],
        |x| mul(&narrow(&x[0], 1, 0, 4)?, &narrow(&x[0], 1, 2, 4)?),
        |x| x[0].narrow(1, 0, 4)? * x[0].narrow(1, 2, 4)?,
    ),
    case(
        "heads",
        &[&[2, 3, 8]],
        |x| reshape(&transpose(&reshape(&x[0], (2, 3, 4, 2))?, 1, 2)?, (8, 6)),
        |x| x[0].reshape((2, 3, 4, 2))?.transpose(1, 2)?.reshape((8, 6)),
    ),
];

/// The identity, as one of this crate's ops.
fn through_ours(x: &Tensor) -> candle_core::Result<Tensor> {
    leaky_relu(x, LeakyReLUOptions::default().negative_slope(1.0))
}

#[test]
fn values_and_gradients_are_candles_in_any_layout() -> Result<()> {
    type Source = Box<dyn Fn(&Tensor) -> candle_core::Result<Tensor>>;
    let layouts = LAYOUTS.map(|layout| (format!("{layout:?}"), Box::new(move |x: &Tensor| layout.store(x)) as Source));
    let sources = Vec::from_iter(layouts.into_iter().chain([("ours".into(), Box::new(through_ours) as Source)]));
    for (device, dtype) in targets() {
        for (case, (source_name, source)) in CASES.iter().flat_map(|case| sources.iter().map(move |s| (case, s))) {
            let run = |function: Function, inputs: &[Tensor]| {
                function(&inputs.iter().map(source).collect::<candle_core::Result<Vec<_>>>()?)
            };
            let seeded = case.shapes.iter().zip(0..).map(|(&shape, seed)| place(&random(shape, seed), &device, dtype));
            let inputs = Vec::from_iter(seeded);
            let upstream = place(&random(run(case.ours, &inputs)?.shape(), 9), &device, dtype);
            let actual = through_autograd(|x| run(case.ours, x), &inputs, &upstream)?;

            let widen = |tensor: &Tensor| tensor.to_device(CPU)?.to_dtype(DType::F64);
            let inputs: Vec<Tensor> = inputs.iter().map(widen).collect::<Result<_, _>>()?;
            let expected = through_autograd(|x| run(case.stock, x), &inputs, &widen(&upstream)?)?;
            for (actual, expected) in actual.iter().zip(&expected) {
                assert_eq!((actual.dims(), actual.dtype()), (expected.dims(), dtype), "{}", case.name);
                let expected = values(expected);
                check_close(&values(actual), &expected, 0.0, 4.0 * epsilon(dtype) * largest(&expected))
                    .with_context(|| format!("{}, {source_name}, {dtype:?}", case.name))?;
            }
        }
    }
    Ok(())
}

#[test]
fn empty_tensors_have_empty_or_zero_gradients() -> Result<()> {
    let empty = variable(&Tensor::zeros((0, 3), DType::F32, CPU)?);
    let bias = random_variable(3, 0);
    let full = random_variable((2, 3), 1);
    for (_, backward) in PASSES {
        let nothing = narrow(&tanh(&full)?, 0, 2, 0)?;
        let gradients = backward(&cat(&[add(&empty, &bias)?, nothing, full.clone()], 0)?)?;
        assert_eq!(gradients.get(&empty).context("no gradient")?.dims(), [0, 3]);
        assert_eq!(gradient(&gradients, &bias)?, [0.0; 3]);
        assert_eq!(gradient(&gradients, &full)?, [1.0; 6]);

        let layer = linear(3, 3, 0);
        let thrice = cat(&[layer.forward(&empty)?, layer.forward(&empty)?, layer.forward(&empty)?], 0)?;
        assert_eq!(gradient(&backward(&thrice)?, layer.weight())?, [0.0; 9]);
        let featureless = variable(&Tensor::zeros((4, 0), DType::F32, CPU)?);
        let layer = linear(0, 3, 0);
        let twice = add(&layer.forward(&featureless)?, &layer.forward(&featureless)?)?;
        assert_eq!(backward(&twice)?.get(&featureless).context("no gradient")?.dims(), [4, 0]);
    }
    Ok(())
}

#[test]
fn half_gradients_are_summed_in_f32() -> Result<()> {
    // Summed in bf16, a thousand ones stop at 256.
    let x = variable(&Tensor::zeros(4, DType::BF16, CPU)?);
    let shared = tanh(&x)?;
    let copies = cat(&vec![&shared; 1000], 0)?;
    assert_eq!(gradient(&copies.backward()?, &x)?, [1000.0; 4]);
    assert_eq!(gradient(&autograd::backward(&cat(&vec![&x; 1000], 0)?)?, &x)?, [1000.0; 4]);
    let batch = Tensor::zeros((1000, 4), DType::BF16, CPU)?;
    assert_eq!(gradient(&add(&batch, &x)?.backward()?, &x)?, [1000.0; 4]);
    Ok(())
}

#[test]
fn integers_are_served_too() -> Result<()> {
    let x = Tensor::new(&[[1u32, 2], [3, 4]], CPU)?;
    let turned = transpose(&mul(&add(&x, &x)?, &x)?, 0, 1)?;
    let flat = reshape(&cat(&[narrow(&turned, 0, 1, 1)?, x], 0)?, 6)?;
    assert_eq!(flat.to_vec1::<u32>()?, [8, 32, 1, 2, 3, 4]);
    Ok(())
}

#[test]
fn the_gradients_of_two_terms_share_no_storage() -> Result<()> {
    let a = random_variable(2, 0);
    let b = random_variable(2, 1);
    let gradients = autograd::backward(&add(&a, &b)?)?;
    gradients.get(&a).context("no gradient")?.zero_set()?;
    assert_eq!(gradient(&gradients, &b)?, [1.0; 2]);
    Ok(())
}

#[test]
fn what_does_not_fit_is_refused() -> Result<()> {
    let x = random_variable((2, 3), 0);
    assert_refused(add(&x, random(2, 0)), &["add", "[2, 3]", "[2]"]);
    assert_refused(mul(&x, &x.to_dtype(DType::F64)?), &["mul", "f32", "f64"]);
    let tall = random((1, 1), 0).broadcast_as((1 << 32, 1))?;
    assert_refused(add(&tall, &tall.t()?), &["too large"]);
    assert_refused(reshape(&x, (4, 2)), &["reshape", "[2, 3]", "[4, 2]"]);
    assert_refused(transpose(&x, 0, 2), &["transpose", "2"]);
    assert_refused(narrow(&x, 1, 2, 2), &["narrow"]);
    assert_refused(narrow(&x, 1, usize::MAX, 2), &["narrow"]);
    assert_refused(cat(&[] as &[Tensor], 0), &["cat", "at least one"]);
    assert_refused(cat(&[&x, &x.t()?], 0), &["cat", "[2, 3]", "[3, 2]"]);
    assert_refused(cat(&[&x, &x.to_dtype(DType::F16)?], 0), &["cat", "f32", "f16"]);
    Ok(())
}
