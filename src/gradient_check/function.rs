//! Compares a backward pass with finite differences.

use candle_core::{DType, Module, Result, Tensor, Var, bail};

use crate::random::Generator;
use crate::tensor::{download, elements};

const STEP: f64 = 1e-6;
const TOLERANCE: f64 = 1e-5;

/// Checks the gradient of `function` at `x` against central differences, in f64 on the CPU.
///
/// `function` is a module or a closure, and need not be elementwise. It runs twice for each element of `x`, so keep
/// `x` small, and away from kinks. The error names the first element whose two gradients differ by more than
/// 1e-5, relatively or absolutely.
pub fn check_gradient(function: &impl Module, x: &Tensor) -> Result<()> {
    let x = Var::from_tensor(&download(&x.detach())?.to_dtype(DType::F64)?)?;
    let y = function.forward(&x)?;

    // Unequal weights, or the gradient of a softmax's sum would be zero whatever its backward does.
    let mut weights = vec![0f64; y.elem_count()];
    Generator::new(0).fill_uniform(&mut weights, 0.5, 1.5);
    let weights = Tensor::from_vec(weights, y.shape(), y.device())?;
    let Some(gradient) = y.mul(&weights)?.sum_all()?.backward()?.remove(&x) else {
        bail!("check_gradient: no gradient reaches the input")
    };

    let point = elements::<f64>(&x)?;
    for (index, by_backward) in elements::<f64>(&gradient)?.into_iter().enumerate() {
        let at = point[index];
        let step = STEP * at.abs().max(1.0);
        let shifted = |by: f64| {
            let mut moved = point.clone();
            moved[index] += by;
            function.forward(&Tensor::from_vec(moved, x.shape(), x.device())?)
        };
        let rise = elements::<f64>(&shifted(step)?.sub(&shifted(-step)?)?.mul(&weights)?.sum_all()?)?[0];
        let by_differences = rise / (2.0 * step);
        let agrees = (by_backward - by_differences).abs() <= TOLERANCE * by_differences.abs().max(1.0);
        if !agrees {
            bail!(
                "check_gradient: at element {index} (x = {at}) the backward pass gives {by_backward}, \
                 but finite differences give {by_differences}"
            )
        }
    }
    Ok(())
}
