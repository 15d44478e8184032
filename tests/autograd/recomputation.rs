//! `recompute` changes what is kept, and nothing else.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use candle_core::{DType, Module, Tensor};
use candle_layers::autograd::{backward, no_grad, recompute};
use candle_layers::functional::{add, mul};
use candle_layers::*;
use candle_nn::{VarBuilder, VarMap};

use crate::common::*;
use crate::{CPU, PASSES, gradient, linear, random_variable, tanh, variable};

/// A block with two kinds of random layer, running statistics and stock ops.
fn block() -> Result<Sequential> {
    let norm = BatchNorm::new(6, 1e-5, VarBuilder::from_varmap(&VarMap::new(), DType::F32, CPU))?;
    let inner = Sequential::new().with(linear(6, 6, 0)).with(norm).with(Dropout::default().with_seed(1));
    Ok(inner.with(RReLU::default().with_seed(2)).with(linear(6, 6, 3)))
}

/// The outputs, gradients and buffers of two steps through a block that is applied twice.
fn two_steps(
    apply: fn(&Sequential, &Tensor) -> candle_core::Result<Tensor>,
    pass: crate::Backward,
) -> Result<Vec<f64>> {
    let block = block()?;
    let mut results = Vec::new();
    for seed in 0..2 {
        let x = random_variable((8, 6), seed);
        let y = apply(&block, &add(&x, &apply(&block, &x)?)?)?;
        let gradients = pass(&mul(&y, random((8, 6), 9))?)?;
        results.extend(values(&y));
        for variable in block.parameters().iter().chain([&x]) {
            results.extend(gradient(&gradients, variable)?);
        }
        results.extend(block.buffers().iter().flat_map(values));
    }
    Ok(results)
}

fn recomputed(block: &Sequential, x: &Tensor) -> candle_core::Result<Tensor> {
    let block = block.clone();
    recompute([x], move |[x]| block.forward(x))
}

fn recomputed_twice_over(block: &Sequential, x: &Tensor) -> candle_core::Result<Tensor> {
    let block = block.clone();
    recompute([x], move |[x]| recomputed(&block, x))
}

#[test]
fn masks_statistics_and_gradients_are_those_of_a_plain_run() -> Result<()> {
    let expected = two_steps(Sequential::forward, Tensor::backward)?;
    for (_, pass) in PASSES {
        for apply in [recomputed, recomputed_twice_over] {
            check_close(&two_steps(apply, pass)?, &expected, 1e-5, 1e-5)?;
        }
    }
    Ok(())
}

#[test]
fn an_unseeded_dropout_function_draws_the_same_mask_again() -> Result<()> {
    let x = variable(&Tensor::ones(256, DType::F32, CPU)?);
    let y = recompute([&x], |[x]| dropout(x, DropoutFuncOptions::default()))?;
    for (_, pass) in PASSES {
        assert_eq!(gradient(&pass(&y)?, &x)?, values(&y));
    }
    Ok(())
}

#[test]
fn it_takes_several_inputs_and_outputs_and_runs_once_more() -> Result<()> {
    let a = variable(&Tensor::new(&[2f32, 3.0], CPU)?);
    let b = variable(&Tensor::new(&[5f32, 7.0], CPU)?);
    let order = Tensor::new(&[1u32, 0], CPU)?;
    for (_, pass) in PASSES {
        let runs = Arc::new(AtomicUsize::new(0));
        let counter = runs.clone();
        let [product, _unused, swapped] = recompute([&a, &b, &order], move |[a, b, order]| {
            counter.fetch_add(1, Ordering::Relaxed);
            Ok([mul(a, b)?, tanh(a)?, a.index_select(order, 0)?])
        })?;
        let gradients = pass(&add(&product, &(swapped * &b)?)?)?;
        assert_eq!(gradient(&gradients, &a)?, [5.0 + 7.0, 7.0 + 5.0]);
        assert_eq!(gradient(&gradients, &b)?, [2.0 + 3.0, 3.0 + 2.0]);
        assert_eq!(runs.load(Ordering::Relaxed), 2);
    }
    Ok(())
}

#[test]
fn captured_layers_learn_from_an_untracked_input() -> Result<()> {
    let layer = linear(3, 2, 0);
    let x = random((4, 3), 0);
    let captured = layer.clone();
    let y = recompute([&x], move |[x]| captured.forward(&relu(x, ReLUOptions::default().inplace(true))?))?;
    let expected = values(&x.relu()?.sum(0)?).repeat(2);
    check_close(&gradient(&no_grad(|| backward(&y))?, layer.weight())?, &expected, 1e-6, 0.0)
}

#[test]
fn what_cannot_be_run_again_is_an_error() -> Result<()> {
    let x = random_variable(8, 0);
    let hidden = tanh(&x)?;
    assert_refused(recompute([&x], move |[x]| add(x, &hidden)), &["recompute", "captured", "tanh", "input"]);

    let noisy = recompute([&x], |[x]| mul(x, &x.randn_like(0.0, 1.0)?))?;
    assert_refused(backward(&noisy), &["recompute", "other values"]);
    assert_refused(recompute([&x], |[x]| x.argmax(0)), &["recompute", "u32"]);
    Ok(())
}

#[test]
fn a_tensor_that_leaves_the_closure_by_another_way_is_an_error() -> Result<()> {
    let x = random_variable(8, 0);
    for (_, pass) in PASSES {
        let (sender, receiver) = std::sync::mpsc::channel();
        let y = recompute([&x], move |[x]| {
            sender.send(mul(x, x)?).map_err(candle_core::Error::msg)?;
            tanh(x)
        })?;
        assert_refused(pass(&add(&y, &receiver.recv()?)?), &["recompute", "didn't return"]);
    }
    Ok(())
}

#[test]
fn it_runs_on_every_device_with_stock_ops_and_views_inside() -> Result<()> {
    for (device, dtype) in targets() {
        let x = variable(&vector(&[1.0, 2.0, 3.0], &device, dtype));
        let weight = variable(&vector(&[0.5, -2.0], &device, dtype));
        for (_, pass) in PASSES {
            let captured = weight.clone();
            let y = recompute([&x], move |[x]| mul(&functional::narrow(x, 0, 1, 2)?.sqr()?, &captured))?;
            let gradients = pass(&y)?;
            assert_eq!(gradient(&gradients, &x)?, [0.0, 2.0, -12.0]);
            assert_eq!(gradient(&gradients, &weight)?, [4.0, 9.0]);
        }
    }
    Ok(())
}

#[test]
fn an_unused_output_sends_nothing_through_an_infinite_slope() -> Result<()> {
    let a = variable(&Tensor::new(&[1f32], CPU)?);
    let b = variable(&Tensor::new(&[0f32], CPU)?);
    for (_, pass) in PASSES {
        let [outside, _] = recompute([&a, &b.sqrt()?], |[a, root]| Ok([a.clone(), root.clone()]))?;
        let [deeper, _] = recompute([&a, &tanh(&b.sqrt()?)?], |[a, root]| Ok([a.clone(), add(a, root)?]))?;
        let [inside, _] = recompute([&a, &b], |[a, b]| Ok([a.clone(), b.sqrt()?]))?;
        for first in [outside, deeper, inside] {
            let loss = add(&first, &b)?;
            assert_eq!(values(&crate::derivative(&loss, &b)?), [1.0]);
            let gradients = pass(&loss)?;
            assert_eq!([gradient(&gradients, &a)?, gradient(&gradients, &b)?], [[1.0]; 2]);
        }
    }
    Ok(())
}
