//! Every released public name, and the variants of the enums.

#![allow(unused_imports, reason = "an import shows that the name exists")]

use std::fmt::{Debug, Display};
use std::str::FromStr;

use candle_layers::autograd::{backward, is_recomputing, no_grad, recompute};
use candle_layers::lora::{LoraOptions, TargetModules, attach, load, merge, remove, save, unmerge};
use candle_layers::loss::{
    BCEOptions, BCEWithLogitsOptions, CrossEntropyOptions, HuberOptions, KLDivOptions, L1Options, Loss, MSEOptions,
    NLLOptions, Reduction, SmoothL1Options, Weights, binary_cross_entropy, binary_cross_entropy_with,
    binary_cross_entropy_with_logits, binary_cross_entropy_with_logits_with, cross_entropy, cross_entropy_with,
    huber_loss, huber_loss_with, kl_div, kl_div_with, l1_loss, l1_loss_with, linear_cross_entropy,
    linear_cross_entropy_with, mse_loss, mse_loss_with, nll_loss, nll_loss_with, smooth_l1_loss, smooth_l1_loss_with,
};
use candle_layers::optim::{
    Accumulator, AdamOptions, AdamW, AdamWOptions, Algorithm, AnnealStrategy, AnyOptimizer, ConstantRateOptions,
    CosineAnnealingLROptions, CosineAnnealingWarmRestartsOptions, Curve, ExponentialLROptions, GradScaler,
    GradScalerOptions, LinearLROptions, MultiStepLROptions, MuonOptions, MuonScaling, OneCycleLROptions, Optimizer,
    OptimizerConfig, ParamGroup, ParamsAdamW, PlateauMode, PolynomialLROptions, RMSpropOptions,
    ReduceLROnPlateauOptions, Run, SGDOptions, Schedule, StepLROptions, ThresholdMode,
};
use candle_layers::parallel::{LocalLoss, Replica, Sampler, World, run};
use candle_layers::{
    Activation, AdaptiveAvgPool1d, AdaptiveAvgPool1dOptions, AdaptiveAvgPool2d, AdaptiveAvgPool2dOptions,
    AdaptiveAvgPool3d, AdaptiveAvgPool3dOptions, AdaptiveAvgPoolNd, AdaptiveAvgPoolNdOptions, AsLayer, AttentionMasks,
    AttentionOptions, AvgPool1d, AvgPool1dOptions, AvgPool2d, AvgPool2dOptions, AvgPool3d, AvgPool3dOptions, AvgPoolNd,
    AvgPoolNdOptions, BatchNorm, BatchNorm1d, BatchNorm1dOptions, BatchNorm2d, BatchNorm2dOptions, BatchNorm3d,
    BatchNorm3dOptions, BatchNormNd, BatchNormNdOptions, CELU, CELUOptions, CausalAlignment, ConstantOptions,
    Container, Conv1d, Conv1dFuncOptions, Conv1dOptions, Conv2d, Conv2dFuncOptions, Conv2dOptions, Conv3d,
    Conv3dFuncOptions, Conv3dOptions, ConvNd, ConvNdFuncOptions, ConvNdOptions, ConvTranspose1d,
    ConvTranspose1dFuncOptions, ConvTranspose1dOptions, ConvTranspose2d, ConvTranspose2dFuncOptions,
    ConvTranspose2dOptions, ConvTranspose3d, ConvTranspose3dFuncOptions, ConvTranspose3dOptions, ConvTransposeNd,
    ConvTransposeNdFuncOptions, ConvTransposeNdOptions, Custom, DiracOptions, Dropout, Dropout2d, Dropout2dOptions,
    DropoutFuncOptions, DropoutOptions, ELU, ELUOptions, Embedding, EmbeddingFuncOptions, EmbeddingOptions, FanMode,
    Flatten, FlattenOptions, Formula, Functional, GELU, GELU10, GELU10Options, GELUApproximation, GELUOptions, GLU,
    GLUOptions, GRU, GRUOptions, Gain, GeGLU, GeGLUOptions, Generator, GroupNorm, GroupNormOptions, Hardshrink,
    HardshrinkOptions, Hardsigmoid, HardsigmoidOptions, Hardswish, HardswishOptions, Hardtanh, HardtanhOptions,
    Identity, IdentityOptions, Init, InstanceNorm1d, InstanceNorm1dOptions, InstanceNorm2d, InstanceNorm2dOptions,
    InstanceNorm3d, InstanceNorm3dOptions, InstanceNormNd, InstanceNormNdOptions, KaimingOptions, LSTM, LSTMOptions,
    LSTMState, Laplace, LaplaceOptions, Layer, LayerConfig, LayerNorm, LayerNormOptions, LeakyReLU, LeakyReLUOptions,
    Linear, LinearOptions, LoadOptions, LoadReport, LogSigmoid, LogSigmoidOptions, LogSoftmax, LogSoftmaxOptions,
    MaxPool1d, MaxPool1dOptions, MaxPool2d, MaxPool2dOptions, MaxPool3d, MaxPool3dOptions, MaxPoolNd, MaxPoolNdOptions,
    Member, MemberMut, Mish, MishOptions, ModelConfig, MultiheadAttention, MultiheadAttentionOptions, Nonlinearity,
    NormFuncOptions, NormalOptions, OneOrEach, OrthogonalOptions, PReLU, PReLUOptions, Padding, PaddingMode, PerAxis,
    QuickGELU, QuickGELUOptions, RMSNorm, RMSNormOptions, RReLU, RReLUFuncOptions, RReLUOptions, ReGLU, ReGLUOptions,
    ReLU, ReLU6, ReLU6Options, ReLUOptions, Real, RmsNorm, RotaryEmbedding, RotaryEmbeddingFuncOptions,
    RotaryEmbeddingOptions, SELU, SELUOptions, SaveOptions, Sequential, SiLU, SiLUOptions, Sigmoid, SigmoidOptions,
    Softmax, Softmax2d, Softmax2dOptions, SoftmaxOptions, Softmin, SoftminOptions, Softplus, SoftplusOptions,
    Softshrink, SoftshrinkOptions, Softsign, SoftsignOptions, SparseOptions, SqrtSoftplus, SqrtSoftplusOptions,
    SquaredReLU, SquaredReLUOptions, SwiGLU, SwiGLUOptions, Tanh, TanhOptions, Tanhshrink, TanhshrinkOptions,
    Threshold, ThresholdOptions, TransformerDecoderLayer, TransformerDecoderLayerOptions, TransformerEncoderLayer,
    TransformerEncoderLayerOptions, TruncNormalOptions, Unflatten, UnflattenOptions, UniformOptions, Upsample,
    UpsampleMode, UpsampleOptions, Visitor, VisitorMut, XavierOptions, batch_norm, build_and_load, calculate_gain,
    celu, check_gradient, conv_transpose1d, conv_transpose1d_no_bias, conv_transpose2d, conv_transpose2d_no_bias,
    conv1d, conv1d_no_bias, conv2d, conv2d_no_bias, defer_checks, dropout, elu, embedding, fan_in_and_fan_out, geglu,
    geglu_pair, gelu, gelu_10, glu, glu_pair, group_norm, hardshrink, hardsigmoid, hardswish, hardtanh, impl_layer,
    laplace, layer_norm, layer_norm_no_bias, leaky_relu, log_softmax, logsigmoid, mish, prelu, quick_gelu, reglu,
    reglu_pair, relu, relu6, rms_norm, rrelu, scaled_dot_product_attention, selu, sigmoid, silu, softmax, softmax2d,
    softmin, softplus, softshrink, softsign, sqrt_softplus, squared_relu, swiglu, swiglu_pair, tanh, tanhshrink,
    threshold,
};

// These two share some names with the root.
mod functional {
    use candle_layers::functional::{
        adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d, add, avg_pool1d, avg_pool2d, avg_pool3d,
        batch_norm, cat, conv_transpose1d, conv_transpose2d, conv_transpose3d, conv1d, conv2d, conv3d, dropout2d,
        embedding, flatten, group_norm, gru, instance_norm, interpolate, lstm, max_pool1d, max_pool2d, max_pool3d, mul,
        narrow, reshape, rotary_embedding, scaled_dot_product_attention, transpose, unflatten,
    };
}

mod checkpoint {
    use candle_layers::checkpoint::{LoadOptions, LoadReport, LoadRule, RuleReport, SaveOptions, metadata, read, save};
}

mod variants {
    use candle_layers::Activation::{
        CELU, ELU, GELU, GELU10, GLU, GeGLU, Hardshrink, Hardsigmoid, Hardswish, Hardtanh, Identity, Laplace,
        LeakyReLU, LogSigmoid, LogSoftmax, Mish, PReLU, QuickGELU, RReLU, ReGLU, ReLU, ReLU6, SELU, SiLU, Sigmoid,
        Softmax, Softmax2d, Softmin, Softplus, Softshrink, Softsign, SqrtSoftplus, SquaredReLU, SwiGLU, Tanh,
        Tanhshrink, Threshold,
    };
    use candle_layers::Init::{
        Constant, Dirac, Eye, KaimingNormal, KaimingUniform, Normal, Ones, Orthogonal, Sparse, TruncNormal, Uniform,
        XavierNormal, XavierUniform, Zeros,
    };
    use candle_layers::LayerConfig::{
        Activation, AdaptiveAvgPool1d, AdaptiveAvgPool2d, AdaptiveAvgPool3d, AvgPool1d, AvgPool2d, AvgPool3d,
        BatchNorm1d, BatchNorm2d, BatchNorm3d, Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d,
        ConvTranspose3d, Dropout, Dropout2d, Embedding, Flatten, GRU, GroupNorm, InstanceNorm1d, InstanceNorm2d,
        InstanceNorm3d, LSTM, LayerNorm, Linear, MaxPool1d, MaxPool2d, MaxPool3d, RMSNorm, RotaryEmbedding, Sequential,
        TransformerEncoderLayer, Unflatten, Upsample,
    };
    use candle_layers::checkpoint::LoadRule::{AllowMissing, Ignore, Rename, RenamePart, Transformers, Transpose};
    use candle_layers::loss::Loss::{BCE, BCEWithLogits, CrossEntropy, Huber, KLDiv, L1, MSE, NLL, SmoothL1};
    use candle_layers::optim::Algorithm::{Adam, AdamW, Muon, RMSprop, SGD};
    use candle_layers::optim::Curve::{
        Constant as _, CosineAnnealingLR, CosineAnnealingWarmRestarts, ExponentialLR, LinearLR, MultiStepLR,
        OneCycleLR, PolynomialLR, ReduceLROnPlateau, StepLR,
    };
}

/// Checks that each variant prints as its name, and is parsed from it.
#[track_caller]
fn spelled<T: Copy + Debug + Display + FromStr + PartialEq>(variants: &[T], names: &str) {
    assert_eq!(Vec::from_iter(variants.iter().map(T::to_string)).join(" "), names);
    assert_eq!(Vec::from_iter(names.split(' ').flat_map(str::parse::<T>)), variants);
}

pub fn spellings() {
    spelled(&[AnnealStrategy::Cos, AnnealStrategy::Linear], "cos linear");
    spelled(&[CausalAlignment::TopLeft, CausalAlignment::BottomRight], "top_left bottom_right");
    spelled(&[FanMode::FanIn, FanMode::FanOut], "fan_in fan_out");
    spelled(&[GELUApproximation::None, GELUApproximation::Tanh], "none tanh");
    spelled(&[MuonScaling::Original, MuonScaling::MatchRmsAdamW], "original match_rms_adamw");
    spelled(&[MuonScaling::SpectralUnclamped], "spectral_unclamped");
    spelled(&[Nonlinearity::Linear, Nonlinearity::Sigmoid, Nonlinearity::Tanh], "linear sigmoid tanh");
    spelled(&[Nonlinearity::ReLU, Nonlinearity::LeakyReLU, Nonlinearity::SELU], "relu leaky_relu selu");
    spelled(&[Nonlinearity::Conv1D, Nonlinearity::ConvTranspose1D], "conv1d conv_transpose1d");
    spelled(&[Nonlinearity::Conv2D, Nonlinearity::ConvTranspose2D], "conv2d conv_transpose2d");
    spelled(&[Nonlinearity::Conv3D, Nonlinearity::ConvTranspose3D], "conv3d conv_transpose3d");
    spelled(&[PaddingMode::Zeros, PaddingMode::Reflect], "zeros reflect");
    spelled(&[PaddingMode::Replicate, PaddingMode::Circular], "replicate circular");
    spelled(&[PlateauMode::Min, PlateauMode::Max], "min max");
    spelled(&[Reduction::Mean, Reduction::Sum, Reduction::None, Reduction::BatchMean], "mean sum none batchmean");
    spelled(&[ThresholdMode::Rel, ThresholdMode::Abs], "rel abs");
    spelled(&[UpsampleMode::Nearest, UpsampleMode::NearestExact, UpsampleMode::Area], "nearest nearest-exact area");
    spelled(&[UpsampleMode::Linear, UpsampleMode::Bilinear, UpsampleMode::Trilinear], "linear bilinear trilinear");
    spelled(&[UpsampleMode::Bicubic], "bicubic");
}
