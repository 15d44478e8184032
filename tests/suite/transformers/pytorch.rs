//! The cases against PyTorch's f64 answers.

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_layers::checkpoint;

use crate::CPU;
use crate::common::transformers::{Case, cases};
use crate::common::*;

/// The bound is in steps of the dtype at the size of each tensor's largest value, or at `least_size`.
fn compare(actual: &[Tensor], expected: &[Tensor], dtype: DType, steps: f64, least_size: f64) -> Result<()> {
    ensure!(actual.len() == expected.len(), "{} tensors, but expected {}", actual.len(), expected.len());
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        ensure!(actual.dims() == expected.dims(), "tensor {index} is {actual:?}, but expected {expected:?}");
        ensure!(actual.dtype() == dtype, "tensor {index} is {actual:?}");
        let bound = steps * epsilon(dtype) * largest(&values(expected)).max(least_size);
        check_close(&values(actual), &values(expected), 0.0, bound).with_context(|| format!("tensor {index}"))?;
    }
    Ok(())
}

fn steps(case: &Case, device: &Device, dtype: DType) -> f64 {
    match (case, dtype.size_in_bytes()) {
        // PyTorch's own angle, at a position of 100,000, is no nearer.
        (Case::Rotary { offset: 1000.., .. }, 8) => 1e5,
        (_, 4..) => 32.0,
        _ if case.is_a_layer() => 8.0,
        // A GPU rounds the logits.
        (Case::Head { .. }, _) if !device.is_cpu() => 8.0,
        // One rounding.
        _ => 0.51,
    }
}

#[test]
fn values_and_gradients() -> Result<()> {
    let mut answered = 0;
    for (number, case) in cases().iter().enumerate() {
        let expected = Vec::from_iter((0..).map_while(|index| find_answer(&format!("transformers/{number}/{index}"))));
        answered += usize::from(!expected.is_empty());
        for (device, dtype) in targets().into_iter().filter(|_| !expected.is_empty()) {
            for layout in LAYOUTS.into_iter().filter(|&layout| layout != Layout::Broadcast) {
                // A key's bias has no effect, so its gradient is what its terms' rounding leaves.
                case.run(&device, dtype, layout, 0)
                    .and_then(|actual| compare(&actual, &expected, dtype, steps(case, &device, dtype), 1.0))
                    .with_context(|| format!("{case:?}, {dtype:?}, {layout:?} on {device:?}"))?;
            }
        }
    }
    assert_eq!(answered, cases().len() - 1, "all but the one with dropout");
    Ok(())
}

#[test]
#[ignore = "needs the file that tests/pytorch/transformer_cases.py writes; .ci/run runs it"]
fn random_cases() -> Result<()> {
    let path = std::env::var("RANDOM_TRANSFORMER_CASES")?;
    let mut answers = checkpoint::read(&path, CPU)?;
    let cases: Vec<Case> = serde_json::from_str(&checkpoint::metadata(&path)?["cases"])?;
    let mut failures = Vec::new();
    let mut refused = 0;
    for (number, case) in cases.iter().enumerate() {
        let expected =
            Vec::from_iter((0..).map_while(|index| answers.remove(&format!("transformers/{number}/{index}"))));
        refused += usize::from(expected.is_empty());
        for dtype in [DType::F32, DType::F64] {
            // Some results are small by cancellation, while their terms are not.
            let outcome = match case.run(CPU, dtype, LAYOUTS[number % 5], 0) {
                Ok(actual) => compare(&actual, &expected, dtype, steps(case, CPU, dtype), 64.0),
                Err(_) if expected.is_empty() => Ok(()),
                Err(error) => Err(error),
            };
            failures.extend(outcome.err().map(|error| format!("{case:?}, {dtype:?}: {error:#}")));
        }
    }
    println!("{} cases, of which PyTorch refuses {refused}", cases.len());
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}
