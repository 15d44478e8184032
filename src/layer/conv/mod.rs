//! Convolutions, and transposed ones.

mod from_candle;
mod padding;
mod plain;
mod shared;
mod transposed;

pub(crate) use from_candle::forward_of_stock;
pub use from_candle::{
    conv_transpose1d, conv_transpose1d_no_bias, conv_transpose2d, conv_transpose2d_no_bias, conv1d, conv1d_no_bias,
    conv2d, conv2d_no_bias,
};
pub use padding::{Padding, PaddingMode};
pub use plain::{
    Conv1d, Conv1dFuncOptions, Conv1dOptions, Conv2d, Conv2dFuncOptions, Conv2dOptions, Conv3d, Conv3dFuncOptions,
    Conv3dOptions, ConvNd, ConvNdFuncOptions, ConvNdOptions,
};
pub use transposed::{
    ConvTranspose1d, ConvTranspose1dFuncOptions, ConvTranspose1dOptions, ConvTranspose2d, ConvTranspose2dFuncOptions,
    ConvTranspose2dOptions, ConvTranspose3d, ConvTranspose3dFuncOptions, ConvTranspose3dOptions, ConvTransposeNd,
    ConvTransposeNdFuncOptions, ConvTransposeNdOptions,
};

/// The functions of tensors, whose names are also those of candle-nn's constructors.
pub mod functions {
    pub use super::plain::{conv1d, conv2d, conv3d};
    pub use super::transposed::{conv_transpose1d, conv_transpose2d, conv_transpose3d};
}
