#![doc = include_str!("../README.md")]
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

// The kernel tests share their table of ops with the integration tests.
#[cfg(test)]
extern crate self as candle_layers;

mod activation;
mod backend;
mod config;
mod formula;
mod init;
mod layer;
mod model;
mod ops;
mod random;
mod tensor;
mod tree;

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
    Threshold, ThresholdOptions, celu, check_gradient, dropout, elu, geglu, geglu_pair, gelu, gelu_10, glu, glu_pair,
    hardshrink, hardsigmoid, hardswish, hardtanh, laplace, leaky_relu, log_softmax, logsigmoid, mish, quick_gelu,
    reglu, reglu_pair, relu, relu6, rrelu, selu, sigmoid, silu, softmax, softmax2d, softmin, softplus, softshrink,
    softsign, sqrt_softplus, squared_relu, swiglu, swiglu_pair, tanh, tanhshrink, threshold,
};
pub use checkpoint::{LoadOptions, LoadReport, SaveOptions};
pub use config::{OneOrEach, PerAxis};
pub use formula::{Formula, Real};
pub use init::{
    ConstantOptions, DiracOptions, FanMode, Gain, Init, KaimingOptions, Nonlinearity, NormalOptions, OrthogonalOptions,
    SparseOptions, TruncNormalOptions, UniformOptions, XavierOptions, calculate_gain, fan_in_and_fan_out,
};
pub use layer::{
    AdaptiveAvgPool1d, AdaptiveAvgPool1dOptions, AdaptiveAvgPool2d, AdaptiveAvgPool2dOptions, AdaptiveAvgPool3d,
    AdaptiveAvgPool3dOptions, AdaptiveAvgPoolNd, AdaptiveAvgPoolNdOptions, AttentionMasks, AttentionOptions, AvgPool1d,
    AvgPool1dOptions, AvgPool2d, AvgPool2dOptions, AvgPool3d, AvgPool3dOptions, AvgPoolNd, AvgPoolNdOptions, BatchNorm,
    BatchNorm1d, BatchNorm1dOptions, BatchNorm2d, BatchNorm2dOptions, BatchNorm3d, BatchNorm3dOptions, BatchNormNd,
    BatchNormNdOptions, CausalAlignment, Conv1d, Conv1dFuncOptions, Conv1dOptions, Conv2d, Conv2dFuncOptions,
    Conv2dOptions, Conv3d, Conv3dFuncOptions, Conv3dOptions, ConvNd, ConvNdFuncOptions, ConvNdOptions, ConvTranspose1d,
    ConvTranspose1dFuncOptions, ConvTranspose1dOptions, ConvTranspose2d, ConvTranspose2dFuncOptions,
    ConvTranspose2dOptions, ConvTranspose3d, ConvTranspose3dFuncOptions, ConvTranspose3dOptions, ConvTransposeNd,
    ConvTransposeNdFuncOptions, ConvTransposeNdOptions, Dropout2d, Dropout2dOptions, Embedding, EmbeddingFuncOptions,
    EmbeddingOptions, Flatten, FlattenOptions, Functional, GRU, GRUOptions, GroupNorm, GroupNormOptions,
    InstanceNorm1d, InstanceNorm1dOptions, InstanceNorm2d, InstanceNorm2dOptions, InstanceNorm3d,
    InstanceNorm3dOptions, InstanceNormNd, InstanceNormNdOptions, LSTM, LSTMOptions, LSTMState, LayerNorm,
    LayerNormOptions, Linear, LinearOptions, MaxPool1d, MaxPool1dOptions, MaxPool2d, MaxPool2dOptions, MaxPool3d,
    MaxPool3dOptions, MaxPoolNd, MaxPoolNdOptions, MultiheadAttention, MultiheadAttentionOptions, NormFuncOptions,
    Padding, PaddingMode, RMSNorm, RMSNormOptions, RmsNorm, RotaryEmbedding, RotaryEmbeddingFuncOptions,
    RotaryEmbeddingOptions, TransformerDecoderLayer, TransformerDecoderLayerOptions, TransformerEncoderLayer,
    TransformerEncoderLayerOptions, Unflatten, UnflattenOptions, Upsample, UpsampleMode, UpsampleOptions, batch_norm,
    conv_transpose1d, conv_transpose1d_no_bias, conv_transpose2d, conv_transpose2d_no_bias, conv1d, conv1d_no_bias,
    conv2d, conv2d_no_bias, embedding, group_norm, layer_norm, layer_norm_no_bias, rms_norm,
    scaled_dot_product_attention,
};
pub use model::{LayerConfig, ModelConfig, Sequential, build_and_load};
pub use ops::{defer_checks, prelu};
pub use random::Generator;
pub use tree::{AsLayer, Container, Layer, Member, MemberMut, Visitor, VisitorMut};

/// Backward passes, and what the graph keeps for them.
///
/// This crate's ops hand their gradients straight to each other, under candle's `loss.backward()` too.
pub mod autograd {
    mod backward;
    mod custom_op;
    mod dropping;
    mod gradient;
    mod guest;
    pub(crate) mod isolate;
    mod node;
    mod op;
    mod outputs;
    mod pass;
    mod recompute;
    mod replay;
    mod scope;
    mod staged;
    mod token;

    pub use backward::backward;
    pub use recompute::recompute;
    pub use replay::is_recomputing;
    pub use scope::no_grad;

    pub(crate) use backward::{backward_keeping_graph, check_reached_a_variable};
    pub(crate) use gradient::{Gradient, Term, Terms};
    pub(crate) use op::Op;
    pub(crate) use replay::replayable_key;
    pub(crate) use scope::{keeps_backward_graph, prefers_stock_ops, wants_gradient};
    pub(crate) use staged::StagedPass;
}

/// Functions of tensors whose gradients go straight to this crate's other ops.
///
/// They are convolutions, pools, attention and their kin from `torch.nn.functional`, and arithmetic and views that give
/// the values of candle's own. Going back, each of those would cost a tensor of zeros and a sum.
///
/// # Channels last
///
/// Convolutions, pools and `interpolate` give PyTorch's shapes, with the channels last in memory. This crate's activations,
/// norms over channels, `add`, `mul` and `cat` keep that order, so between those nothing is ever transposed. candle's own
/// ops take such a tensor more slowly, and some only after `.contiguous()`.
///
/// # Views
///
/// `reshape`, `transpose` and `narrow` share their input's storage. They copy a tracked input that none of this crate's
/// ops made, any tracked input under [`no_grad`](autograd::no_grad), and a view that is already 16 views deep.
pub mod functional {
    pub use crate::layer::functions::{
        adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d, avg_pool1d, avg_pool2d, avg_pool3d, batch_norm,
        conv_transpose1d, conv_transpose2d, conv_transpose3d, conv1d, conv2d, conv3d, dropout2d, embedding, flatten,
        group_norm, gru, instance_norm, interpolate, lstm, max_pool1d, max_pool2d, max_pool3d, rotary_embedding,
        scaled_dot_product_attention, unflatten,
    };
    pub use crate::ops::{add, cat, mul, narrow, reshape, transpose};
}

/// Safetensors files in and out.
///
/// Models use [`Layer::save`] and [`Layer::load`]. This module has their options, and the same guarantees for plain
/// named tensors.
pub mod checkpoint {
    mod dtypes;
    mod entry;
    mod error;
    mod file;
    mod load;
    mod load_options;
    mod load_report;
    mod matching;
    mod mismatch;
    mod read;
    mod records;
    mod renaming;
    mod replace;
    mod save;
    mod shards;
    mod source;
    mod text;
    mod transformers;
    mod write;

    pub use load_options::{LoadOptions, LoadRule};
    pub use load_report::{LoadReport, RuleReport};
    pub use read::{metadata, read};
    pub use save::{SaveOptions, save};

    pub(crate) use replace::{PARTIAL_PREFIX, replace_with_json, staging_in, sync_folder};
    pub(crate) use {error::file_error, save::save_with_records, source::Source, text::read_text};
}

/// PyTorch's losses, with fused backward passes. Each is a function, and a variant of [`Loss`](loss::Loss).
///
/// An input and its target are never broadcast against each other. Terms are scaled before they are summed, so a mean
/// doesn't overflow on the way.
pub mod loss {
    mod any;
    mod binary_cross_entropy;
    mod class_loss;
    mod criterion;
    mod cross_entropy;
    mod distance;
    mod kl_div;
    mod linear_cross_entropy;
    mod nll;
    mod pointwise;
    mod reduction;
    mod soft_targets;
    mod targets;
    mod weights;

    pub use any::Loss;
    pub use binary_cross_entropy::{
        BCEOptions, BCEWithLogitsOptions, binary_cross_entropy, binary_cross_entropy_with,
        binary_cross_entropy_with_logits, binary_cross_entropy_with_logits_with,
    };
    pub use class_loss::CrossEntropyOptions;
    pub use cross_entropy::{cross_entropy, cross_entropy_with};
    pub use distance::{
        HuberOptions, L1Options, MSEOptions, SmoothL1Options, huber_loss, huber_loss_with, l1_loss, l1_loss_with,
        mse_loss, mse_loss_with, smooth_l1_loss, smooth_l1_loss_with,
    };
    pub use kl_div::{KLDivOptions, kl_div, kl_div_with};
    pub use linear_cross_entropy::{linear_cross_entropy, linear_cross_entropy_with};
    pub use nll::{NLLOptions, nll_loss, nll_loss_with};
    pub use reduction::Reduction;
    pub use weights::Weights;
}

/// LoRA: fine-tunes a frozen model through low-rank updates of its [`Linear`] layers, in PEFT's format.
///
/// An adapter lives inside its layer, so the model's struct and its forward pass stay as they are.
///
/// ```
/// use candle_core::Device;
/// use candle_layers::lora::{self, LoraOptions};
/// use candle_layers::{Generator, Layer, Sequential};
///
/// let mut model = Sequential::open("models/digits", &Device::Cpu)?;
/// lora::attach(&mut model, &LoraOptions::new(["0"]).r(4), &mut Generator::new(0))?;
/// assert_eq!(model.trainable_variables().len(), 2);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub mod lora {
    mod attach;
    mod folder;
    mod merge;
    mod options;
    mod peft_config;
    mod plan;
    mod targets;

    pub use attach::{attach, remove};
    pub use folder::{load, save};
    pub use merge::{merge, unmerge};
    pub use options::{LoraOptions, TargetModules};
}

/// Fused optimisers with groups, learning-rate schedules, gradient accumulation, loss scaling, and runs that resume.
///
/// Start at [`OptimizerConfig`](optim::OptimizerConfig).
pub mod optim {
    mod accumulator;
    mod adam;
    mod adamw;
    mod base;
    mod build;
    mod clip;
    mod config;
    mod finite;
    mod groups;
    mod method;
    mod muon;
    mod rmsprop;
    mod run;
    mod run_folder;
    mod scaler;
    mod schedule;
    mod sgd;
    mod slot;
    mod state_file;

    pub use accumulator::Accumulator;
    pub use adam::{AdamOptions, AdamWOptions};
    pub use adamw::AdamW;
    pub use base::AnyOptimizer;
    pub use candle_nn::{Optimizer, ParamsAdamW};
    pub use config::{Algorithm, OptimizerConfig, ParamGroup};
    pub use muon::{MuonOptions, MuonScaling};
    pub use rmsprop::RMSpropOptions;
    pub use run::Run;
    pub use scaler::{GradScaler, GradScalerOptions};
    pub use schedule::{
        AnnealStrategy, ConstantRateOptions, CosineAnnealingLROptions, CosineAnnealingWarmRestartsOptions, Curve,
        ExponentialLROptions, LinearLROptions, MultiStepLROptions, OneCycleLROptions, PlateauMode, PolynomialLROptions,
        ReduceLROnPlateauOptions, Schedule, StepLROptions, ThresholdMode,
    };
    pub use sgd::SGDOptions;
}

/// Data-parallel training on several processes, GPUs or machines, as PyTorch's `DistributedDataParallel` has it.
///
/// With the `mpi` or `nccl` feature, `mpirun` or `srun` starts the ranks. Without, the same program runs as one process.
/// Start at [`run`](parallel::run) and [`Replica`](parallel::Replica).
pub mod parallel {
    mod agreement;
    mod align;
    mod buckets;
    mod local_loss;
    mod replica;
    mod sampler;
    mod world;

    pub use local_loss::LocalLoss;
    pub use replica::Replica;
    pub use sampler::Sampler;
    pub use world::{World, run};
}

// For `impl_layer!`, tests, benchmarks and `check_device`.
#[doc(hidden)]
pub use autograd::isolate::isolate_backward as __isolate_backward;
#[doc(hidden)]
pub use backend::compile_kernels as __compile_kernels;
#[doc(hidden)]
pub use candle_core::Result as __Result;
#[doc(hidden)]
pub use tensor::{Tally as __Tally, tally as __tally};
#[doc(hidden)]
pub use tree::{Field as __Field, FieldKind as __FieldKind, children as __children};

/// Compiles the code in the manual.
#[cfg(doctest)]
mod manual {
    macro_rules! pages {
        ($($page:ident),*) => {$(
            #[doc = include_str!(concat!("../docs/", stringify!($page), ".md"))]
            mod $page {}
        )*};
    }
    pages!(
        activations,
        convolutions,
        transformers,
        initialisation,
        tree,
        checkpoints,
        lora,
        configs,
        training,
        parallel,
        losses,
        recurrent,
        autograd,
        pytorch,
        architecture
    );
}
