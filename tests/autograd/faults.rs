//! Ways in which an op could give a wrong value or gradient without an error.

use anyhow::{Context, Result};
use candle_core::{DType, ModuleT, Tensor};
use candle_layers::*;

use crate::CPU;
use crate::common::*;

#[test]
fn a_gate_may_be_its_own_factor() -> Result<()> {
    let mish = Activation::from(Mish::default());
    let x = Tensor::new(&[-1f64, 2.0], CPU)?;
    let exact = [-1f64, 2.0].map(|x| x * x * x.exp().ln_1p().tanh());
    check_close(&values(&mish.gated(&x, &x)?), &exact, 1e-14, 0.0)?;
    assert_refused(mish.gated(&x, &x.unsqueeze(0)?), &["Mish", "[2]", "[1, 2]"]);
    Ok(())
}

#[test]
fn candles_embedding_in_a_sequential_sums_its_gradient_in_f32() -> Result<()> {
    let weight = crate::variable(&Tensor::ones((1, 1), DType::BF16, CPU)?);
    let model = Sequential::new().with(candle_nn::Embedding::new(weight.clone(), 1));
    let y = model.forward(&Tensor::zeros(1024, DType::U32, CPU)?)?;
    assert_eq!(crate::gradient(&y.backward()?, &weight)?, [1024.0]);
    Ok(())
}

/// The gradient for one row, written so that nothing cancels: `g − Σ p·g` is `Σ p·(g − gⱼ)`.
fn exact_gradient(name: &str, x: &[f64], grad: &[f64]) -> Vec<f64> {
    let sign = if name == "softmin" { -1.0 } else { 1.0 };
    let total: f64 = x.iter().map(|x| (sign * x).exp()).sum();
    let shares = Vec::from_iter(x.iter().map(|x| (sign * x).exp() / total));
    let term = |i: usize, j: usize| match name {
        "log_softmax" => shares[j] * grad[i] - shares[i] * grad[j],
        _ => sign * shares[i] * shares[j] * (grad[i] - grad[j]),
    };
    Vec::from_iter((0..x.len()).map(|i| (0..x.len()).map(|j| term(i, j)).sum()))
}

#[test]
fn half_softmax_gradients_are_rounded_once() -> Result<()> {
    const COLUMNS: usize = 19;
    for (device, dtype) in targets().into_iter().filter(|(_, dtype)| dtype.size_in_bytes() == 2) {
        for (name, peak) in [("softmax", 9.0), ("softmin", -9.0), ("log_softmax", 9.0)] {
            let peaks = (Tensor::eye(COLUMNS, DType::F32, CPU)? * peak)?;
            let x = place(&(random((COLUMNS, COLUMNS), 0) + peaks)?, &device, dtype);
            let grad = place(&random(x.shape(), 1), &device, dtype);
            let layer: Activation = serde_json::from_str(&format!(r#"{{"type": "{name}", "dim": 1}}"#))?;
            let actual = &through_autograd(|x| layer.forward_t(&x[0], false), std::slice::from_ref(&x), &grad)?[1];

            let [x, grad] = [&x, &grad].map(values);
            let rows = x.chunks(COLUMNS).zip(grad.chunks(COLUMNS));
            let exact = Vec::from_iter(rows.flat_map(|(x, grad)| exact_gradient(name, x, grad)));
            // Half a step, a little for the f32 sums, and half of f16's smallest step.
            check_close(&values(actual), &exact, 0.51 * epsilon(dtype), 3e-8).context(format!("{name}, {dtype:?}"))?;
        }
    }
    Ok(())
}

#[test]
fn a_broadcast_gradient_is_not_overwritten() -> Result<()> {
    let call = SiLU::default().next_call(false).context("SiLU is elementwise")?;
    let x = random((300, 300), 0);
    let row = Tensor::ones(300, DType::F32, CPU)?;
    assert_refused(call.gradient_in_place(&x, &row.broadcast_as(x.shape())?), &["silu", "overlap"]);
    assert_refused(call.gradient_in_place(&x, &row), &["silu", "[300]", "in place"]);
    assert_eq!(values(&row), [1.0; 300]);
    Ok(())
}

#[test]
fn only_the_hardtanh_module_refuses_equal_bounds() -> Result<()> {
    let options = HardtanhOptions::default().min_val(1.0).max_val(1.0);
    let x = Tensor::new(&[-1f32, 2.0], CPU)?;
    let results = through_autograd(|x| hardtanh(&x[0], options), std::slice::from_ref(&x), &x)?;
    assert_eq!(values(&results[0]), [1.0, 1.0]);
    assert_eq!(values(&results[1]), [0.0, 0.0]);
    assert_refused(Hardtanh::new(options), &["min_val", "less than"]);
    Ok(())
}

#[test]
fn a_refused_dropout_leaves_its_stream_alone() -> Result<()> {
    let x = random(64, 0);
    let dropout = Dropout::default().with_seed(1);
    assert_refused(dropout.forward(&Tensor::zeros(3, DType::U32, CPU)?), &["dropout", "u32"]);
    assert_eq!(values(&dropout.forward(&x)?), values(&Dropout::default().with_seed(1).forward(&x)?));
    Ok(())
}
