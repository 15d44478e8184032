//! Values and gradients at kinks, zeros, negative bases, infinities and NaN, against PyTorch's f64 answers.

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_layers::autograd;
use candle_layers::functional as f;

use crate::CPU;
use crate::common::functions::{Case, edge_cases};
use crate::common::maker::Maker;
use crate::common::*;

#[test]
fn values_and_gradients() {
    let mut failures = Vec::new();
    for (number, case) in edge_cases().iter().enumerate() {
        for (device, dtype) in targets() {
            let outcome = check(number, case, &device, dtype);
            failures.extend(outcome.err().map(|error| format!("{case:?}, {dtype:?} on {device:?}: {error:#}")));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

fn check(number: usize, case: &Case, device: &Device, dtype: DType) -> Result<()> {
    let maker = &mut Maker::new(device, dtype, Layout::Contiguous, 0);
    let (mut inputs, outputs) = case.inputs_and_outputs(maker)?;
    inputs.retain(Tensor::is_variable);
    // Never zero, which would hide a point.
    let upstream = place(&(maker.next(outputs[0].dims()).abs()? + 0.25)?, device, dtype);
    let gradients = autograd::backward(&f::mul(&outputs[0], &upstream)?)?;

    let points = Points::of(&inputs, dtype);
    // Rounded, so that it overflows where the dtype does.
    let expected = |index: usize| values(&place(&answer(&format!("edges/{number}/{index}")), CPU, dtype));
    for (index, output) in outputs.iter().enumerate() {
        points.compare(&values(output), &expected(index)).with_context(|| format!("output {index}"))?;
    }
    for (index, input) in inputs.iter().enumerate() {
        let actual = values(gradients.get(input).context("an input got no gradient")?);
        let expected = points.with_our_departures(expected(outputs.len() + index), &actual, &expected(0), case);
        points.compare(&actual, &expected).with_context(|| format!("gradient {index}"))?;
    }
    Ok(())
}

/// A case's inputs, in the groups that its function takes apart from each other: elements, or a matrix's rows.
struct Points {
    groups: Vec<Vec<f64>>,
    are_rows: bool,
    dtype: DType,
}

impl Points {
    fn of(inputs: &[Tensor], dtype: DType) -> Self {
        let group = |index| inputs.iter().flat_map(|input| values(&input.detach().get(index).unwrap())).collect();
        Self { groups: (0..inputs[0].dims()[0]).map(group).collect(), are_rows: inputs[0].rank() == 2, dtype }
    }

    /// `values` are PyTorch's outputs.
    fn with_our_departures(&self, mut gradient: Vec<f64>, ours: &[f64], values: &[f64], case: &Case) -> Vec<f64> {
        let is_linear = ["neg", "affine", "add", "sub", "mul"].contains(&&*case.function);
        let has_numbers = ["pow", "clamp"].contains(&&*case.function) && self.groups[0].len() == 1;
        let is_curve = !self.are_rows && !is_linear && (case.inputs.len() == 1 || has_numbers);
        let is_spread = ["var", "vector_norm"].contains(&&*case.function);
        let width = gradient.len() / self.groups.len();
        for (index, (expected, &ours)) in gradient.iter_mut().zip(ours).enumerate() {
            let has_nan = self.groups[index / width].iter().any(|value| value.is_nan());
            if (has_nan && is_curve) || (is_spread && values[index / width].is_nan() && ours.is_nan()) {
                // A NaN has no slope, where PyTorch may give 0 or ∞.
                *expected = f64::NAN;
            } else if !has_nan && expected.is_nan() {
                // PyTorch has met 0·∞ or ∞ − ∞, where we may give the limit.
                *expected = ours;
            }
        }
        gradient
    }

    fn compare(&self, actual: &[f64], expected: &[f64]) -> Result<()> {
        ensure!(actual.len() == expected.len(), "{} values, but expected {}", actual.len(), expected.len());
        let working_step = epsilon(if self.dtype == DType::F64 { DType::F64 } else { DType::F32 });
        let relative = epsilon(self.dtype).max(16.0 * working_step);
        let absolute = match self.dtype {
            // The terms of a row may cancel.
            _ if self.are_rows => 16.0 * working_step,
            // PyTorch takes the slope of `expm1` from its value.
            DType::F64 => 1e-15,
            DType::F16 => half::f16::MIN_POSITIVE_SUBNORMAL.into(),
            _ => f32::MIN_POSITIVE.into(),
        };
        let width = expected.len() / self.groups.len();
        let groups = self.groups.iter().zip(actual.chunks(width).zip(expected.chunks(width)));
        let faults = Vec::from_iter(groups.filter_map(|(inputs, (actual, expected))| {
            check_close(actual, expected, relative, absolute).err().map(|error| format!("\n  at {inputs:?}, {error}"))
        }));
        ensure!(faults.is_empty(), "{}", faults.concat());
        Ok(())
    }
}
