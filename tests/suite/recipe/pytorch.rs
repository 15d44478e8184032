//! The cases against PyTorch's f64 answers.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

use crate::cases::{Answered, check_random, check_stored};
use crate::common::Layout;
use crate::common::recipe::{Case, cases};

impl Answered for Case {
    const FAMILY: &str = "recipe";
    const LEAST_SIZE: f64 = 0.0;

    fn results(&self, device: &Device, dtype: DType, layout: Layout) -> Result<Vec<Tensor>> {
        self.run(device, dtype, layout, 0)
    }

    fn is_reduced_loss(&self) -> bool {
        match self {
            Case::Loss { options, .. } | Case::LossOf { options, .. } | Case::Ctc { options, .. } => {
                options["reduction"] != "none"
            }
            _ => false,
        }
    }

    fn steps(&self, _: bool, dtype: DType) -> f64 {
        match (self, dtype.size_in_bytes()) {
            (_, 4..) => 32.0,
            // The layers' outputs and gradients are rounded between them.
            (Case::Lstm(_) | Case::Gru(_) | Case::Rnn(_) | Case::Ctc { .. }, _) => 4.0,
            // Every evaluation sees rounded weights, and gives rounded gradients.
            (Case::Lbfgs { .. }, _) => 8.0,
            // One rounding. A decay is taken from the rounded weight.
            (Case::Optimiser { .. }, _) => 0.6,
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
#[ignore = "needs the file that tests/pytorch/recipe_cases.py writes; .ci/run runs it"]
fn random_cases() -> Result<()> {
    check_random::<Case>()
}
