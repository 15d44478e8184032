//! The table of ops against PyTorch's f64 answers, in every dtype, on every device.

use anyhow::{Context, Result};
use candle_core::{DType, ModuleT, Tensor};
use candle_layers::*;

use crate::CPU;
use crate::common::table::{ELEMENTWISE, other_ops};
use crate::common::*;

#[test]
fn elementwise_values_and_gradients() -> Result<()> {
    for (device, dtype) in targets() {
        let x = place(&answer("points"), &device, dtype);
        let upstream = vector(&[-2.0], &device, dtype);
        // PyTorch's f64 cancels in the tails, and a slope near its zero has no relative accuracy.
        let (relative, absolute) = match dtype {
            DType::F64 => (1e-13, 1e-14),
            DType::F32 => (1e-6, 2e-7),
            _ => (epsilon(dtype), 2e-7),
        };
        for row in ELEMENTWISE {
            let (layer, expected) = (row.activation(), answer(row.json));
            let actual = through_autograd(|x| layer.forward_t(&x[0], false), std::slice::from_ref(&x), &upstream)?;
            for (order, factor) in [(0, 1.0), (1, -2.0)] {
                // PyTorch rounds Hardsigmoid's 1/6 to f32 even for f64.
                let relative =
                    if row.json.contains("hardsigmoid") && order == 1 { relative.max(1e-7) } else { relative };
                let rounded = place(&(expected.get(order)? * factor)?, CPU, dtype);
                check_close(&values(&actual[order]), &values(&rounded), relative, absolute)
                    .with_context(|| format!("{}, order {order}, {dtype:?} on {device:?}", row.json))?;
            }
        }
    }
    Ok(())
}

#[test]
fn every_hidden_act_of_transformers_is_known_by_its_name() -> Result<()> {
    let answers = checkpoint::read("tests/data/pytorch.safetensors", CPU)?;
    let named = Vec::from_iter(answers.iter().filter_map(|(key, y)| Some((key.strip_prefix("hidden_act/")?, y))));
    assert_eq!(named.len(), 24);
    for (name, expected) in named {
        let mut activation: Activation = name.parse()?;
        activation.to_dtype(DType::F64)?;
        check_close(&values(&activation.forward(&answers["points"])?), &values(expected), 1e-6, 1e-7)
            .context(name.to_owned())?;
    }
    Ok(())
}

/// The table's own formulas are the yardstick of the accuracy tests, so PyTorch vouches for them too.
#[test]
fn the_textbook_formulas_are_pytorchs() -> Result<()> {
    let points = values(&answer("points"));
    for row in ELEMENTWISE {
        let textbook: Vec<f64> = [row.value, row.slope].iter().flat_map(|f| points.iter().map(|&x| f(x))).collect();
        let relative = if row.json.contains("hardsigmoid") { 1e-7 } else { 1e-12 };
        check_close(&textbook, &values(&answer(row.json).narrow(0, 0, 2)?), relative, 1e-14).context(row.json)?;
    }
    Ok(())
}

#[test]
fn other_values_and_gradients() -> Result<()> {
    for (device, dtype) in targets() {
        for op in other_ops() {
            let stored = |part: String| place(&answer(&format!("{}/{part}", op.name)), &device, dtype);
            let inputs: Vec<Tensor> = (0..op.inputs.len()).map(|index| stored(format!("input{index}"))).collect();
            for (index, actual) in through_autograd(&op.run, &inputs, &stored("upstream".into()))?.iter().enumerate() {
                let expected = answer(&format!("{}/{index}", op.name));
                let is_reduced_loss = index == 0 && expected.rank() == 0;
                let wanted = if is_reduced_loss && dtype.size_in_bytes() == 2 { DType::F32 } else { dtype };
                assert_eq!((actual.dims(), actual.dtype()), (expected.dims(), wanted), "{}", op.name);
                let steps = if dtype.size_in_bytes() == 2 { 3.0 } else { 12.0 };
                check_close(
                    &values(actual),
                    &values(&expected),
                    0.0,
                    steps * epsilon(dtype) * largest(&values(&expected)),
                )
                .with_context(|| format!("{}, tensor {index}, {dtype:?} on {device:?}", op.name))?;
            }
        }
    }
    Ok(())
}

#[test]
fn softmax_is_no_worse_than_pytorchs_f32() -> Result<()> {
    let mut generator = Generator::new(1);
    let mut uniform = |b: f64| {
        Init::Uniform(UniformOptions::default().a(-b).b(b)).sample((16, 5000), DType::F32, CPU, &mut generator)
    };
    let (x, upstream) = (uniform(10.0)?, uniform(1.0)?);
    for name in ["softmax", "log_softmax"] {
        let exact = |x: &[Tensor]| {
            let shares = x[0].exp()?.broadcast_div(&x[0].exp()?.sum_keepdim(1)?)?;
            if name == "softmax" { Ok(shares) } else { shares.log() }
        };
        let exact = through_autograd(exact, &[x.to_dtype(DType::F64)?], &upstream.to_dtype(DType::F64)?)?;
        let layer: Activation = name.parse()?;
        let ours = through_autograd(|x| layer.forward(&x[0]), std::slice::from_ref(&x), &upstream)?;
        let norm = |tensor: &Tensor| values(tensor).iter().map(|value| value * value).sum::<f64>().sqrt();
        for ((ours, exact), theirs) in ours.iter().zip(&exact).zip(values(&answer(&format!("{name}/f32 error")))) {
            let error = norm(&(ours.to_dtype(DType::F64)? - exact)?) / norm(exact);
            println!("{name}: {error:.2e}, and PyTorch {theirs:.2e}");
            assert!(error <= theirs, "{name}: {error:e} against PyTorch's {theirs:e}");
        }
    }
    Ok(())
}
