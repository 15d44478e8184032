#![doc = include_str!("../README.md")]
#![warn(clippy::disallowed_methods)]
#![cfg_attr(feature = "testing", allow(missing_docs, reason = "that feature exports internals"))]

mod activation;
mod backend;
mod config;
mod formula;
mod gradient_check;
mod init;
mod layer;
mod model;
mod ops;
mod random;
mod tensor;
mod trainable;
mod tree;

pub mod autograd;
pub mod checkpoint;
pub mod functional;
pub mod lora;
pub mod loss;
pub mod nn;
pub mod optim;
pub mod parallel;
pub mod quant;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod testing;

pub use activation::{
    Activation, CELU, CELUOptions, Custom, Dropout, DropoutFuncOptions, DropoutOptions, ELU, ELUOptions, GELU, GELU10,
    GELU10Options, GELUApproximation, GELUOptions, GLU, GLUOptions, GeGLU, GeGLUOptions, Hardshrink, HardshrinkOptions,
    Hardsigmoid, HardsigmoidOptions, Hardswish, HardswishOptions, Hardtanh, HardtanhOptions, Identity, IdentityOptions,
    Laplace, LaplaceOptions, LeakyReLU, LeakyReLUOptions, LogSigmoid, LogSigmoidOptions, LogSoftmax, LogSoftmaxOptions,
    Mish, MishOptions, PReLU, PReLUOptions, QuickGELU, QuickGELUOptions, RReLU, RReLUFuncOptions, RReLUOptions, ReGLU,
    ReGLUOptions, ReLU, ReLU6, ReLU6Options, ReLUOptions, SELU, SELUOptions, SiLU, SiLUOptions, Sigmoid,
    SigmoidOptions, Softmax, Softmax2d, Softmax2dOptions, SoftmaxOptions, Softmin, SoftminOptions, Softplus,
    SoftplusOptions, Softshrink, SoftshrinkOptions, Softsign, SoftsignOptions, SqrtSoftplus, SqrtSoftplusOptions,
    SquaredReLU, SquaredReLUOptions, SwiGLU, SwiGLUOptions, Tanh, TanhOptions, Tanhshrink, TanhshrinkOptions,
    Threshold, ThresholdOptions, XIELU, XIELUOptions, celu, dropout, elu, geglu, geglu_pair, gelu, gelu_10, glu,
    glu_pair, hardshrink, hardsigmoid, hardswish, hardtanh, laplace, leaky_relu, log_softmax, logsigmoid, mish,
    quick_gelu, reglu, reglu_pair, relu, relu6, rrelu, selu, sigmoid, silu, softmax, softmax2d, softmin, softplus,
    softshrink, softsign, sqrt_softplus, squared_relu, swiglu, swiglu_pair, tanh, tanhshrink, threshold,
};
pub use checkpoint::{LoadOptions, LoadReport, SaveOptions};
pub use config::{OneOrEach, PerAxis};
pub use formula::{Elementwise, Formula, Real};
pub use gradient_check::{GradientReport, check_gradient, check_gradients};
pub use init::{
    ConstantOptions, DiracOptions, FanMode, Gain, Init, KaimingOptions, Nonlinearity, NormalOptions, OrthogonalOptions,
    SparseOptions, TruncNormalOptions, UniformOptions, XavierOptions, calculate_gain, fan_in_and_fan_out,
};
pub use layer::{
    AdaptiveAvgPool1d, AdaptiveAvgPool1dOptions, AdaptiveAvgPool2d, AdaptiveAvgPool2dOptions, AdaptiveAvgPool3d,
    AdaptiveAvgPool3dOptions, AdaptiveAvgPoolNd, AdaptiveAvgPoolNdOptions, AdaptiveMaxPool1d, AdaptiveMaxPool1dOptions,
    AdaptiveMaxPool2d, AdaptiveMaxPool2dOptions, AdaptiveMaxPool3d, AdaptiveMaxPool3dOptions, AdaptiveMaxPoolNd,
    AdaptiveMaxPoolNdOptions, AlphaDropout, AlphaDropoutOptions, AttentionMasks, AttentionOptions, AvgPool1d,
    AvgPool1dOptions, AvgPool2d, AvgPool2dOptions, AvgPool3d, AvgPool3dOptions, AvgPoolNd, AvgPoolNdOptions, BatchNorm,
    BatchNorm1d, BatchNorm1dOptions, BatchNorm2d, BatchNorm2dOptions, BatchNorm3d, BatchNorm3dOptions, BatchNormNd,
    BatchNormNdOptions, Bilinear, BilinearOptions, CausalAlignment, CircularPad1d, CircularPad1dOptions, CircularPad2d,
    CircularPad2dOptions, CircularPad3d, CircularPad3dOptions, CircularPadNd, CircularPadNdOptions, ConstantPad1d,
    ConstantPad1dOptions, ConstantPad2d, ConstantPad2dOptions, ConstantPad3d, ConstantPad3dOptions, ConstantPadNd,
    ConstantPadNdOptions, Conv1d, Conv1dFuncOptions, Conv1dOptions, Conv2d, Conv2dFuncOptions, Conv2dOptions, Conv3d,
    Conv3dFuncOptions, Conv3dOptions, ConvNd, ConvNdFuncOptions, ConvNdOptions, ConvTranspose1d,
    ConvTranspose1dFuncOptions, ConvTranspose1dOptions, ConvTranspose2d, ConvTranspose2dFuncOptions,
    ConvTranspose2dOptions, ConvTranspose3d, ConvTranspose3dFuncOptions, ConvTranspose3dOptions, ConvTransposeNd,
    ConvTransposeNdFuncOptions, ConvTransposeNdOptions, CosineSimilarity, CosineSimilarityOptions, Dropout1d,
    Dropout1dOptions, Dropout2d, Dropout2dOptions, Dropout3d, Dropout3dOptions, DropoutNd, DropoutNdOptions, Embedding,
    EmbeddingBag, EmbeddingBagMode, EmbeddingBagOptions, EmbeddingFuncOptions, EmbeddingOptions, Flatten,
    FlattenOptions, Fold, FoldOptions, Functional, GRU, GRUCell, GRUCellOptions, GRUOptions, GroupNorm,
    GroupNormOptions, InstanceNorm1d, InstanceNorm1dOptions, InstanceNorm2d, InstanceNorm2dOptions, InstanceNorm3d,
    InstanceNorm3dOptions, InstanceNormNd, InstanceNormNdOptions, LSTM, LSTMCell, LSTMCellOptions, LSTMOptions,
    LSTMState, LayerNorm, LayerNormOptions, Linear, LinearOptions, LocalResponseNorm, LocalResponseNormOptions,
    MaxPool1d, MaxPool1dOptions, MaxPool2d, MaxPool2dOptions, MaxPool3d, MaxPool3dOptions, MaxPoolNd, MaxPoolNdOptions,
    MaxUnpool1d, MaxUnpool1dOptions, MaxUnpool2d, MaxUnpool2dOptions, MaxUnpool3d, MaxUnpool3dOptions, MaxUnpoolNd,
    MaxUnpoolNdOptions, MultiheadAttention, MultiheadAttentionOptions, NormFuncOptions, Padding, PaddingMode,
    PairwiseDistance, PairwiseDistanceOptions, PixelShuffle, PixelShuffleOptions, PixelUnshuffle,
    PixelUnshuffleOptions, RMSNorm, RMSNormOptions, RNN, RNNCell, RNNCellOptions, RNNNonlinearity, RNNOptions,
    ReflectionPad1d, ReflectionPad1dOptions, ReflectionPad2d, ReflectionPad2dOptions, ReflectionPad3d,
    ReflectionPad3dOptions, ReflectionPadNd, ReflectionPadNdOptions, ReplicationPad1d, ReplicationPad1dOptions,
    ReplicationPad2d, ReplicationPad2dOptions, ReplicationPad3d, ReplicationPad3dOptions, ReplicationPadNd,
    ReplicationPadNdOptions, RmsNorm, RotaryEmbedding, RotaryEmbeddingFuncOptions, RotaryEmbeddingOptions,
    SyncBatchNorm, SyncBatchNormOptions, Transformer, TransformerDecoder, TransformerDecoderLayer,
    TransformerDecoderLayerOptions, TransformerDecoderOptions, TransformerEncoder, TransformerEncoderLayer,
    TransformerEncoderLayerOptions, TransformerEncoderOptions, TransformerOptions, Unflatten, UnflattenOptions, Unfold,
    UnfoldOptions, Upsample, UpsampleMode, UpsampleOptions, ZeroPad1d, ZeroPad1dOptions, ZeroPad2d, ZeroPad2dOptions,
    ZeroPad3d, ZeroPad3dOptions, ZeroPadNd, ZeroPadNdOptions, batch_norm, conv_transpose1d, conv_transpose1d_no_bias,
    conv_transpose2d, conv_transpose2d_no_bias, conv1d, conv1d_no_bias, conv2d, conv2d_no_bias, embedding, group_norm,
    layer_norm, layer_norm_no_bias, rms_norm, scaled_dot_product_attention,
};
pub use model::{LayerConfig, ModelConfig, Sequential, build_and_load};
pub use ops::{defer_checks, prelu, read_scalars};
pub use random::Generator;
pub use tensor::empty_cache;
pub use trainable::{Instance, Trainable};
pub use tree::{AsLayer, Container, Layer, Member, MemberMut, Visitor, VisitorMut};

/// What [`impl_layer!`] expands to.
#[doc(hidden)]
pub mod __private {
    pub use candle_core::{ModuleT, Result, Tensor};

    pub use crate::model::in_given_mode;
    pub use crate::tree::{Field, FieldKind, children};
}

#[cfg(doctest)]
mod manual;
