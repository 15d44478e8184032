//! The cases against PyTorch's f64 answers.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

use crate::cases::{Answered, check_random, check_stored};
use crate::common::Layout;
use crate::common::transformers::{Case, cases};

impl Answered for Case {
    const FAMILY: &str = "transformers";
    /// A key's bias has no effect, so its gradient is what its terms' rounding leaves.
    const LEAST_SIZE: f64 = 1.0;

    fn results(&self, device: &Device, dtype: DType, layout: Layout) -> Result<Vec<Tensor>> {
        self.run(device, dtype, layout, 0)
    }

    fn is_reduced_loss(&self) -> bool {
        matches!(self, Case::Head { options, .. } if options["reduction"] != "none")
    }

    fn steps(&self, on_gpu: bool, dtype: DType) -> f64 {
        match (self, dtype.size_in_bytes()) {
            // PyTorch's own angle, at a position of 100,000, is no nearer.
            (Case::Rotary { offset: 1000.., .. }, 8) => 1e5,
            (_, 4..) => 32.0,
            _ if self.is_a_layer() => 8.0,
            // A GPU rounds the logits.
            (Case::Head { .. }, _) if on_gpu => 8.0,
            // One rounding.
            _ => 0.51,
        }
    }
}

#[test]
fn values_and_gradients() -> Result<()> {
    assert_eq!(check_stored(&cases())?, 1, "the one with dropout");
    Ok(())
}

#[test]
#[ignore = "needs the file that tests/pytorch/transformer_cases.py writes; .ci/run runs it"]
fn random_cases() -> Result<()> {
    check_random::<Case>()
}
