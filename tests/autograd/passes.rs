//! Backward passes that repeat, nest, run side by side or fail.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier, Mutex};

use anyhow::Result;
use candle_core::{Module, Tensor, bail};
use candle_layers::autograd::{backward, no_grad};
use candle_layers::functional::add;
use candle_layers::optim::{Accumulator, Optimizer};
use candle_layers::{LSTMState, Layer, Linear};

use crate::common::*;
use crate::probe::probe;
use crate::{CPU, PASSES, gradient, linear, random_variable, tanh, variable};

/// The gradient of `Σ tanh(h) + h` for the weight, where `h` is the layer's output, from candle's ops.
fn residual_gradient(layer: &Linear, x: &Tensor) -> Result<Vec<f64>> {
    let slopes = (2.0 - stock_forward(layer, x)?.tanh()?.sqr()?)?;
    Ok(values(&slopes.t()?.matmul(x)?))
}

fn stock_forward(layer: &Linear, x: &Tensor) -> Result<Tensor> {
    Ok(candle_nn::Linear::new(layer.weight().clone(), layer.bias().cloned()).forward(x)?)
}

#[test]
fn a_pass_can_be_repeated_until_one_frees_the_graph() -> Result<()> {
    let layer = linear(4, 3, 0);
    let x = random((5, 4), 0);
    let hidden = layer.forward(&x)?;
    let loss = add(&tanh(&hidden)?, &hidden)?;
    let expected = residual_gradient(&layer, &x)?;
    for gradients in [loss.backward()?, loss.backward()?, backward(&loss)?] {
        check_close(&gradient(&gradients, layer.weight())?, &expected, 1e-5, 1e-6)?;
    }
    for (_, pass) in PASSES {
        assert_refused(pass(&loss), &["add", "freed", "twice"]);
    }
    Ok(())
}

#[test]
fn a_pass_inside_another_has_gradients_of_its_own() -> Result<()> {
    let layer = linear(4, 3, 0);
    let x = random((5, 4), 0);
    let hidden = layer.forward(&x)?;
    let found = Arc::new(Mutex::new(Vec::new()));
    let inner = found.clone();
    let weight = layer.weight().clone();
    let nesting = probe(&hidden, move |hidden| {
        inner.lock().unwrap().push(hidden.sum_all()?.backward()?.remove(&weight));
        Ok(())
    })?;
    let loss = add(&tanh(&nesting)?, &hidden)?;

    let expected = residual_gradient(&layer, &x)?;
    check_close(&gradient(&loss.backward()?, layer.weight())?, &expected, 1e-5, 1e-6)?;
    let mut accumulator = Accumulator::new(&layer);
    accumulator.backward(&loss)?;
    check_close(&values(accumulator.get("weight").unwrap()), &expected, 1e-5, 1e-6)?;
    check_close(&gradient(&backward(&loss)?, layer.weight())?, &expected, 1e-5, 1e-6)?;

    let column_sums = values(&x.sum(0)?).repeat(3);
    let found = found.lock().unwrap();
    assert_eq!(found.len(), 3);
    found.iter().try_for_each(|inner| check_close(&values(inner.as_ref().unwrap()), &column_sums, 1e-5, 1e-6))
}

#[test]
fn passes_on_several_threads_share_one_graph() -> Result<()> {
    const THREADS: usize = 4;
    let layer = linear(4, 3, 0);
    let x = random((5, 4), 0);
    let hidden = layer.forward(&x)?;
    // All threads wait here with a gradient for `hidden` under way.
    let barrier = Barrier::new(THREADS);
    let meeting = probe(&hidden, move |_| {
        barrier.wait();
        Ok(())
    })?;
    let shared = add(&tanh(&meeting)?, &hidden)?;

    let expected = residual_gradient(&layer, &x)?;
    std::thread::scope(|scope| {
        let run = |factor: f64| -> Result<Vec<Vec<f64>>> {
            let scaled = (&shared * factor)?;
            let unscaled = |_| Ok(values(&(scaled.backward()?.remove(layer.weight()).unwrap() / factor)?));
            (0..50).map(unscaled).collect()
        };
        let threads = Vec::from_iter((1..=THREADS).map(|factor| scope.spawn(move || run(factor as f64))));
        for thread in threads {
            thread.join().unwrap()?.iter().try_for_each(|actual| check_close(actual, &expected, 1e-5, 1e-6))?;
        }
        Ok(())
    })
}

#[test]
fn a_pass_after_one_that_failed_starts_clean() -> Result<()> {
    let layer = linear(4, 3, 0);
    let x = random((5, 4), 0);
    let hidden = layer.forward(&x)?;
    let fails = Arc::new(AtomicBool::new(true));
    let switch = fails.clone();
    let flaky = probe(&hidden, move |_| if switch.load(Ordering::Relaxed) { bail!("out of luck") } else { Ok(()) })?;
    let loss = add(&tanh(&flaky)?, &hidden)?;

    // One loop makes every call, so that each runs at the same place on the stack.
    for should_fail in [true, false, true, true, false] {
        fails.store(should_fail, Ordering::Relaxed);
        let result = loss.backward();
        if should_fail {
            assert_refused(result, &["out of luck"]);
        } else {
            check_close(&gradient(&result?, layer.weight())?, &residual_gradient(&layer, &x)?, 1e-5, 1e-6)?;
        }
    }
    Ok(())
}

#[test]
fn our_backward_gives_the_variables_gradients_and_no_others() -> Result<()> {
    let layer = linear(4, 3, 0);
    let scale = random_variable(4, 1);
    let loss = layer.forward(&random((5, 4), 0).broadcast_mul(&scale)?)?.mul(&random((5, 3), 2))?;
    let gradients = backward(&loss)?;
    assert_eq!(gradients.get_ids().count(), 3);
    for variable in [layer.weight(), layer.bias().unwrap(), &scale] {
        assert!(!gradients.get(variable).unwrap().track_op());
    }
    assert_eq!(gradient(&backward(&scale)?, &scale)?, [1.0; 4]);
    assert_refused(backward(&random(3, 0)), &["no variable"]);
    Ok(())
}

#[test]
fn a_stock_op_that_ends_the_graph_ends_it_for_our_ops_too() -> Result<()> {
    let x = variable(&Tensor::new(&[0.5f32, 0.25], CPU)?);
    for (name, pass) in PASSES {
        let gradients = pass(&add(&tanh(&tanh(&x)?.floor()?)?, &x)?)?;
        assert_eq!(gradient(&gradients, &x)?, [1.0, 1.0], "{name}");
    }
    assert_refused(backward(&tanh(&x.floor()?)?), &["no variable"]);
    Ok(())
}

#[test]
fn a_stock_optimiser_steps_with_either_pass() -> Result<()> {
    for (_, pass) in PASSES {
        let layer = linear(4, 3, 0);
        let x = random((5, 4), 0);
        let expected = values(layer.weight()).into_iter().zip(residual_gradient(&layer, &x)?);
        let expected = Vec::from_iter(expected.map(|(weight, gradient)| weight - 0.5 * gradient));
        let hidden = layer.forward(&x)?;
        candle_nn::SGD::new(layer.trainable_variables(), 0.5)?.step(&pass(&add(&tanh(&hidden)?, &hidden)?)?)?;
        check_close(&values(layer.weight()), &expected, 1e-5, 1e-6)?;
    }
    Ok(())
}

#[test]
fn no_grad_holds_for_its_own_scope_and_thread() -> Result<()> {
    let x = random_variable(3, 0);
    let is_tracked = || tanh(&x).unwrap().track_op();
    no_grad(|| {
        no_grad(|| assert!(!is_tracked()));
        assert!(!is_tracked());
        assert!(std::thread::scope(|scope| scope.spawn(is_tracked).join().unwrap()));
    });
    assert!(std::panic::catch_unwind(|| no_grad(|| panic!("on purpose"))).is_err());
    assert!(is_tracked());

    // A graph from before can still be differentiated.
    let doubled = add(&x, &x)?;
    for (_, pass) in PASSES {
        assert_eq!(gradient(&no_grad(|| pass(&doubled))?, &x)?, [2.0; 3]);
    }
    Ok(())
}

#[test]
fn nothing_that_comes_out_of_no_grad_is_tracked() -> Result<()> {
    let s = variable(&Tensor::new(1f32, CPU)?);
    for (_, pass) in PASSES {
        let target = no_grad(|| &s * 1.0)?;
        assert_eq!(gradient(&pass(&((&s * 2.0)? - target)?.sqr()?)?, &s)?, [4.0]);
    }

    let nested =
        no_grad(|| anyhow::Ok((s.clone(), Some([s.exp()?]), vec![LSTMState { h: s.sqr()?, c: s.neg()? }], 1)))?;
    let (itself, Some([exponential]), states, _) = nested else { unreachable!() };
    assert!(![&itself, &exponential, &states[0].h, &states[0].c].iter().any(|tensor| tensor.track_op()));
    Ok(())
}
