//! Convolutions, and transposed ones.

mod from_candle;
mod padding;
pub(super) mod plain;
mod shared;
pub(super) mod transposed;

pub(crate) use from_candle::forward_of_candle_conv;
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
