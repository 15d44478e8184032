//! Modules, a file to each family.

mod functional;
mod linear;
mod norm;
mod parameter;
mod stock;

pub use functional::Functional;
pub use linear::{Linear, LinearOptions};
pub use norm::{
    LayerNorm, LayerNormOptions, RMSNorm, RMSNormOptions, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm,
};
pub use stock::BatchNorm;
