//! The cases against PyTorch's f64 answers.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

use crate::cases::{Answered, check_random, check_stored};
use crate::common::Layout;
use crate::common::functions::{Case, FUNCTIONS, cases};

impl Answered for Case {
    const FAMILY: &str = "functions";
    const LEAST_SIZE: f64 = 0.0;

    fn results(&self, device: &Device, dtype: DType, layout: Layout) -> Result<Vec<Tensor>> {
        self.run(device, dtype, layout, 0)
    }

    fn steps(&self, _: bool, dtype: DType) -> f64 {
        match dtype.size_in_bytes() {
            4.. => 32.0,
            // It rounds between its steps.
            _ if self.function == "einsum" => 2.0,
            _ => 0.51,
        }
    }
}

#[test]
fn values_and_gradients() -> Result<()> {
    assert_eq!(check_stored(&cases())?, 0);
    Ok(())
}

#[test]
fn every_function_has_a_case() {
    let cases = cases();
    for (name, ..) in FUNCTIONS {
        assert!(cases.iter().any(|case| case.function == *name), "{name} has none");
    }
}

#[test]
#[ignore = "needs the file that tests/pytorch/function_cases.py writes; .ci/run runs it"]
fn random_cases() -> Result<()> {
    check_random::<Case>()
}
