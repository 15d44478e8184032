//! New parameters.

use candle_core::{DType, Device, Result, Shape, Tensor, Var};

use crate::init::Init;
use crate::random::Generator;

/// A new variable. `Init` checks the shape and the dtype.
pub fn parameter(
    init: &Init,
    shape: impl Into<Shape>,
    dtype: DType,
    device: &Device,
    generator: &mut Generator,
) -> Result<Tensor> {
    Ok(Var::from_tensor(&init.sample(shape, dtype, device, generator)?)?.into_inner())
}
