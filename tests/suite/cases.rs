//! Holds cases against PyTorch's f64 answers: the stored ones, and the random ones that `.ci/run` has PyTorch write.

use std::fmt::Debug;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_layers::checkpoint;
use candle_layers::testing::dry_run;
use candle_layers::testing::gpu::plan::Dialect;
use serde::de::DeserializeOwned;

use crate::CPU;
use crate::common::*;

/// Some results are small by cancellation, while their terms are not.
const LEAST_SIZE_IN_RANDOM_CASES: f64 = 64.0;

pub trait Answered: Debug + DeserializeOwned {
    /// What the names of its answers start with.
    const FAMILY: &str;
    /// The least size that a stored case's bound is taken at.
    const LEAST_SIZE: f64;

    fn results(&self, device: &Device, dtype: DType, layout: Layout) -> Result<Vec<Tensor>>;

    /// Whether its first result is a mean or a sum of losses.
    fn is_reduced_loss(&self) -> bool {
        false
    }

    /// The bound, in steps of the dtype at the size of each tensor's largest value.
    fn steps(&self, on_gpu: bool, dtype: DType) -> f64;
}

fn compare(
    actual: &[Tensor],
    expected: &[Tensor],
    dtype: DType,
    steps: f64,
    least_size: f64,
    is_reduced_loss: bool,
) -> Result<()> {
    ensure!(actual.len() == expected.len(), "{} tensors, but expected {}", actual.len(), expected.len());
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        ensure!(actual.dims() == expected.dims(), "tensor {index} is {actual:?}, but expected {expected:?}");
        let wanted = match expected.dtype() {
            other if !other.is_float() => other,
            _ if index == 0 && is_reduced_loss && dtype.size_in_bytes() == 2 => DType::F32,
            _ => dtype,
        };
        ensure!(actual.dtype() == wanted, "tensor {index} is {actual:?}");
        let bound = steps * epsilon(dtype) * largest(&values(expected)).max(least_size);
        check_close(&values(actual), &values(expected), 0.0, bound).with_context(|| format!("tensor {index}"))?;
    }
    Ok(())
}

fn answers<C: Answered>(number: usize, mut find: impl FnMut(&str) -> Option<Tensor>) -> Vec<Tensor> {
    (0..).map_while(|index| find(&format!("{}/{number}/{index}", C::FAMILY))).collect()
}

/// On every device, in every dtype and layout, and along a GPU's code paths on the CPU.
/// Gives the number of cases that have no answer.
pub fn check_stored<C: Answered>(cases: &[C]) -> Result<usize> {
    let mut unanswered = 0;
    for (number, case) in cases.iter().enumerate() {
        let expected = answers::<C>(number, find_answer);
        if expected.is_empty() {
            unanswered += 1;
            continue;
        }
        for (device, dtype) in targets() {
            for layout in LAYOUTS.into_iter().filter(|&layout| layout != Layout::Broadcast) {
                case.results(&device, dtype, layout)
                    .and_then(|actual| {
                        compare(
                            &actual,
                            &expected,
                            dtype,
                            case.steps(!device.is_cpu(), dtype),
                            C::LEAST_SIZE,
                            case.is_reduced_loss(),
                        )
                    })
                    .with_context(|| format!("{case:?}, {dtype:?}, {layout:?} on {device:?}"))?;
            }
        }
        for dtype in FLOATS {
            let (results, _) = dry_run(Dialect::Cuda, || case.results(CPU, dtype, Layout::Contiguous));
            results
                .and_then(|actual| {
                    compare(&actual, &expected, dtype, case.steps(true, dtype), C::LEAST_SIZE, case.is_reduced_loss())
                })
                .with_context(|| format!("{case:?}, {dtype:?} on a GPU's code paths"))?;
        }
    }
    Ok(unanswered)
}

/// A case that PyTorch refuses must be refused here too.
pub fn check_random<C: Answered>() -> Result<()> {
    let path = format!("{}/{}.safetensors", std::env::var("RANDOM_CASES")?, C::FAMILY);
    let mut all_answers = checkpoint::read(&path, CPU)?;
    let cases: Vec<C> = serde_json::from_str(&checkpoint::metadata(&path)?["cases"])?;
    let mut failures = Vec::new();
    let mut refused = 0;
    for (number, case) in cases.iter().enumerate() {
        let expected = answers::<C>(number, |name| all_answers.remove(name));
        refused += usize::from(expected.is_empty());
        for dtype in [DType::F32, DType::F64] {
            let outcome = match case.results(CPU, dtype, LAYOUTS[number % 5]) {
                Ok(actual) => compare(
                    &actual,
                    &expected,
                    dtype,
                    case.steps(false, dtype),
                    LEAST_SIZE_IN_RANDOM_CASES,
                    case.is_reduced_loss(),
                ),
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
