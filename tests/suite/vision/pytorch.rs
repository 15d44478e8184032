//! Convolutions, pools, norms over channels and resizing against PyTorch's f64 answers.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

use crate::cases::{Answered, check_random, check_stored};
use crate::common::Layout;
use crate::common::vision::{Case, cases};

impl Answered for Case {
    const FAMILY: &str = "vision";
    const LEAST_SIZE: f64 = 0.0;

    fn results(&self, device: &Device, dtype: DType, layout: Layout) -> Result<Vec<Tensor>> {
        self.run(device, dtype, layout, 0)
    }

    fn steps(&self, _: bool, dtype: DType) -> f64 {
        if dtype.size_in_bytes() == 2 { 3.0 } else { 12.0 }
    }
}

#[test]
fn values_gradients_and_statistics() -> Result<()> {
    assert_eq!(check_stored(&cases())?, 0);
    Ok(())
}

#[test]
#[ignore = "needs the file that tests/pytorch/vision.py writes; .ci/run runs it"]
fn random_cases() -> Result<()> {
    check_random::<Case>()
}
