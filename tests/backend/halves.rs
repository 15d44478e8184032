//! Looked up or computed, a result in a half type is the one in f32, rounded once.

use anyhow::{Context, Result};
use candle_core::{DType, ModuleT, Tensor, Var};
use candle_layers::testing::*;
use half::{bf16, f16};

use super::CPU;
use crate::common::table::ELEMENTWISE;
use crate::common::{check_close, values};

/// All 65,536 values, in an order that an odd `step` through their bits gives.
fn every_half(dtype: DType, step: u16) -> Result<Tensor> {
    let bits = (0..=u16::MAX).map(|index| index.wrapping_mul(step));
    Ok(match dtype {
        DType::F16 => Tensor::from_iter(bits.map(f16::from_bits), CPU)?,
        _ => Tensor::from_iter(bits.map(bf16::from_bits), CPU)?,
    })
}

/// The output, then the input's gradient for each of `grads`. They are computed in `working`, and rounded as `x` is.
fn results(layer: &impl ModuleT, x: &Tensor, grads: &[Tensor], working: DType) -> Result<Vec<f64>> {
    let input = Var::from_tensor(&x.to_dtype(working)?)?;
    let (output, backward) = isolate_backward(|| layer.forward_t(&input, false))?;
    let mut results = vec![output.detach()];
    for grad in grads {
        results.extend(backward(&grad.to_dtype(working)?)?.into_iter().flatten());
    }
    Ok(values(&Tensor::cat(&results, 0)?.to_dtype(x.dtype())?))
}

#[test]
fn every_instruction_set_gives_the_rounded_f32_result_for_every_half() -> Result<()> {
    for dtype in [DType::F16, DType::BF16] {
        let x = every_half(dtype, 1)?;
        let infinite = Tensor::full(f32::INFINITY, x.shape(), CPU)?.contiguous()?;
        let grads = [every_half(dtype, 40_503)?, infinite];
        for row in ELEMENTWISE {
            let layer = row.activation();
            let expected = results(&layer, &x, &grads, DType::F32)?;
            for (name, set) in InstructionSet::available() {
                let actual = set.force(|| results(&layer, &x, &grads, dtype))?;
                check_close(&actual, &expected, 0.0, 0.0)
                    .with_context(|| format!("{}, {dtype:?}, {name}", row.json))?;
            }
        }
    }
    Ok(())
}
