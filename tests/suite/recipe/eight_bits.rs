//! AdamW with 8-bit state, against AdamW, which is held against PyTorch.

use anyhow::Result;
use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor};
use candle_layers::optim::*;

use super::lone_weight;
use crate::CPU;
use crate::common::*;

/// It leaves a part of a block over.
const LENGTH: usize = 5000;

/// The weight after some steps from zero, and the size of the saved state.
fn trained(options: impl Into<Algorithm>, dtype: DType, gradient: impl Fn(u64) -> Tensor) -> Result<(Tensor, u64)> {
    let (model, weight) = lone_weight(&[0.0; LENGTH], dtype)?;
    let mut optimiser = OptimizerConfig::new(options).build(&model)?;
    for step in 0..200 {
        let mut gradients = GradStore::default();
        gradients.insert(&weight, gradient(step).to_dtype(dtype)?);
        optimiser.step(&gradients)?;
    }
    let file = tempfile::NamedTempFile::new()?;
    optimiser.save(&model, file.path())?;
    Ok((weight.detach().to_dtype(DType::F64)?, bytes_in(file.path())))
}

/// The gradients' sizes span a factor of about a thousand within each block.
#[test]
fn it_follows_adamw_with_a_quarter_of_the_state() -> Result<()> {
    let sizes = (random(LENGTH, 1000) * 1.2)?.exp()?;
    let gradient = |step| ((random(LENGTH, step) + 0.5).unwrap() * &sizes).unwrap();
    for dtype in FLOATS {
        let (exact, whole_bytes) = trained(AdamWOptions::default(), dtype, gradient)?;
        let (actual, bytes) = trained(AdamW8bitOptions::default(), dtype, gradient)?;
        let norm = |x: Tensor| anyhow::Ok(values(&x.sqr()?.sum_all()?)[0].sqrt());
        let error = norm((actual - &exact)?)? / norm(exact)?;
        assert!(error < 0.1, "{dtype:?}: {error}");
        assert!(dtype != DType::F32 || (bytes as f64) < 0.3 * whole_bytes as f64, "{bytes} of {whole_bytes} bytes");
    }
    Ok(())
}

/// A second moment that rounded to zero would give a step without bound.
#[test]
fn a_tiny_gradient_beside_a_huge_one_takes_no_longer_steps() -> Result<()> {
    let sizes = Tensor::from_iter((0..LENGTH).map(|index| [1e6f32, 1e-6, 0.0, 1.0][index % 4]), CPU)?;
    let (weight, _) =
        trained(AdamW8bitOptions::default(), DType::F32, |step| (random(LENGTH, step) * &sizes).unwrap())?;
    let weight = values(&weight);
    assert!(weight.iter().all(|value| value.abs() < 200.0 * 1e-3));
    assert!(weight.iter().skip(2).step_by(4).all(|&value| value == 0.0));
    Ok(())
}
