//! Modules, a file to each family.

mod attention;
mod channel_norm;
mod closure;
mod conv;
mod declare;
mod dropout2d;
mod embedding;
mod flatten;
pub mod functions;
mod linear;
mod norm;
pub(crate) mod outline;
mod parameter;
mod pool;
mod recurrent;
mod rotary;
mod stock;
mod upsample;

pub use attention::{
    AttentionMasks, AttentionOptions, CausalAlignment, MultiheadAttention, MultiheadAttentionOptions,
    TransformerDecoderLayer, TransformerDecoderLayerOptions, TransformerEncoderLayer, TransformerEncoderLayerOptions,
    scaled_dot_product_attention,
};
pub use channel_norm::{
    BatchNorm, BatchNorm1d, BatchNorm1dOptions, BatchNorm2d, BatchNorm2dOptions, BatchNorm3d, BatchNorm3dOptions,
    BatchNormNd, BatchNormNdOptions, GroupNorm, GroupNormOptions, InstanceNorm1d, InstanceNorm1dOptions,
    InstanceNorm2d, InstanceNorm2dOptions, InstanceNorm3d, InstanceNorm3dOptions, InstanceNormNd,
    InstanceNormNdOptions, NormFuncOptions, batch_norm, group_norm,
};
pub use closure::Functional;
pub(crate) use conv::forward_of_stock;
pub use conv::{
    Conv1d, Conv1dFuncOptions, Conv1dOptions, Conv2d, Conv2dFuncOptions, Conv2dOptions, Conv3d, Conv3dFuncOptions,
    Conv3dOptions, ConvNd, ConvNdFuncOptions, ConvNdOptions, ConvTranspose1d, ConvTranspose1dFuncOptions,
    ConvTranspose1dOptions, ConvTranspose2d, ConvTranspose2dFuncOptions, ConvTranspose2dOptions, ConvTranspose3d,
    ConvTranspose3dFuncOptions, ConvTranspose3dOptions, ConvTransposeNd, ConvTransposeNdFuncOptions,
    ConvTransposeNdOptions, Padding, PaddingMode, conv_transpose1d, conv_transpose1d_no_bias, conv_transpose2d,
    conv_transpose2d_no_bias, conv1d, conv1d_no_bias, conv2d, conv2d_no_bias,
};
pub use dropout2d::{Dropout2d, Dropout2dOptions};
pub use embedding::{Embedding, EmbeddingFuncOptions, EmbeddingOptions, embedding};
pub use flatten::{Flatten, FlattenOptions, Unflatten, UnflattenOptions};
pub(crate) use linear::{Adapter, AdapterOrigin, Lora};
pub use linear::{Linear, LinearOptions};
pub use norm::{
    LayerNorm, LayerNormOptions, RMSNorm, RMSNormOptions, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm,
};
pub(crate) use parameter::fresh_copy;
pub use pool::{
    AdaptiveAvgPool1d, AdaptiveAvgPool1dOptions, AdaptiveAvgPool2d, AdaptiveAvgPool2dOptions, AdaptiveAvgPool3d,
    AdaptiveAvgPool3dOptions, AdaptiveAvgPoolNd, AdaptiveAvgPoolNdOptions, AvgPool1d, AvgPool1dOptions, AvgPool2d,
    AvgPool2dOptions, AvgPool3d, AvgPool3dOptions, AvgPoolNd, AvgPoolNdOptions, MaxPool1d, MaxPool1dOptions, MaxPool2d,
    MaxPool2dOptions, MaxPool3d, MaxPool3dOptions, MaxPoolNd, MaxPoolNdOptions,
};
pub use recurrent::{GRU, GRUOptions, LSTM, LSTMOptions, LSTMState};
pub use rotary::{RotaryEmbedding, RotaryEmbeddingFuncOptions, RotaryEmbeddingOptions};
pub use upsample::{Upsample, UpsampleMode, UpsampleOptions};
