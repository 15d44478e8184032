//! Convolutions, pools, norms over channels and resizing against PyTorch's f64 answers.

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Tensor};
use candle_layers::checkpoint;

use crate::CPU;
use crate::common::vision::{Case, cases};
use crate::common::*;

/// `least_size` is for results that are small by cancellation, while their terms are not.
fn compare(actual: &[Tensor], expected: &[Tensor], dtype: DType, least_size: f64) -> Result<()> {
    ensure!(actual.len() == expected.len(), "{} tensors, but expected {}", actual.len(), expected.len());
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        ensure!(actual.dims() == expected.dims(), "tensor {index} is {actual:?}, but expected {expected:?}");
        ensure!(actual.dtype() == if expected.dtype().is_float() { dtype } else { expected.dtype() });
        let steps = if dtype.size_in_bytes() == 2 { 3.0 } else { 12.0 };
        let bound = steps * epsilon(dtype) * largest(&values(expected)).max(least_size);
        check_close(&values(actual), &values(expected), 0.0, bound).with_context(|| format!("tensor {index}"))?;
    }
    Ok(())
}

#[test]
fn values_gradients_and_statistics() -> Result<()> {
    for (device, dtype) in targets() {
        for (number, case) in cases().iter().enumerate() {
            let expected = Vec::from_iter((0..).map_while(|index| find_answer(&format!("vision/{number}/{index}"))));
            for layout in LAYOUTS.into_iter().filter(|&layout| layout != Layout::Broadcast) {
                case.run(&device, dtype, layout, 0)
                    .and_then(|actual| compare(&actual, &expected, dtype, 0.0))
                    .with_context(|| format!("{}, {dtype:?}, {layout:?} on {device:?}", case.layer))?;
            }
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs the file that tests/pytorch/vision.py writes; .ci/run runs it"]
fn random_cases() -> Result<()> {
    let path = std::env::var("RANDOM_CASES")?;
    let mut answers = checkpoint::read(&path, CPU)?;
    let cases: Vec<Case> = serde_json::from_str(&checkpoint::metadata(&path)?["cases"])?;
    let mut failures = Vec::new();
    let mut refused = 0;
    for (number, case) in cases.iter().enumerate() {
        let expected = Vec::from_iter((0..).map_while(|index| answers.remove(&format!("vision/{number}/{index}"))));
        refused += usize::from(expected.is_empty());
        for dtype in [DType::F32, DType::F64] {
            let outcome = match case.run(CPU, dtype, Layout::Contiguous, 0) {
                Ok(actual) => compare(&actual, &expected, dtype, 64.0),
                Err(_) if expected.is_empty() => Ok(()),
                Err(error) => Err(error),
            };
            failures
                .extend(outcome.err().map(|error| format!("{} on {:?}, {dtype:?}: {error:#}", case.layer, case.shape)));
        }
    }
    println!("{} cases, of which PyTorch refuses {refused}", cases.len());
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}
