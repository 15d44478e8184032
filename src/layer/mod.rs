//! Layers with weights, the `Sequential` that chains them, and the config that builds one.

mod config;
mod functional;
mod fused;
mod linear;
mod norm;
mod norm_kernels;
mod sequential;
mod stock;

pub use config::{LayerConfig, ModelConfig};
pub use functional::Functional;
pub use linear::{Linear, LinearOptions};
pub use norm::{
    LayerNorm, LayerNormOptions, RMSNorm, RMSNormOptions, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm,
};
pub use sequential::Sequential;
pub use stock::BatchNorm;

use candle_core::{DType, Device, Result, Shape, Tensor, Var};

use crate::init::Init;
use crate::random::Generator;

/// A new variable. `Init` checks the shape and the dtype.
fn parameter(
    init: &Init,
    shape: impl Into<Shape>,
    dtype: DType,
    device: &Device,
    generator: &mut Generator,
) -> Result<Tensor> {
    Ok(Var::from_tensor(&init.sample(shape, dtype, device, generator)?)?.into_inner())
}
