//! PyTorch's activations: for each, its options, a module, a function and an [`Activation`] variant.

mod any;
mod custom;
mod declare;
mod exponential;
mod gated;
mod gelu;
mod gradient_check;
mod names;
mod piecewise;
mod prelu;
mod random;
mod sigmoid;
mod softmax;

pub use any::Activation;
pub use custom::Custom;
pub(crate) use declare::module;
pub use exponential::{CELU, CELUOptions, ELU, ELUOptions, SELU, SELUOptions, celu, elu, selu};
pub use gated::{
    GLU, GLUOptions, GeGLU, GeGLUOptions, ReGLU, ReGLUOptions, SwiGLU, SwiGLUOptions, geglu, geglu_pair, glu, glu_pair,
    reglu, reglu_pair, swiglu, swiglu_pair,
};
pub use gelu::{
    GELU, GELU10, GELU10Options, GELUApproximation, GELUOptions, Laplace, LaplaceOptions, QuickGELU, QuickGELUOptions,
    gelu, gelu_10, laplace, quick_gelu,
};
pub use gradient_check::check_gradient;
pub use piecewise::{
    Hardshrink, HardshrinkOptions, Hardsigmoid, HardsigmoidOptions, Hardswish, HardswishOptions, Hardtanh,
    HardtanhOptions, Identity, IdentityOptions, LeakyReLU, LeakyReLUOptions, ReLU, ReLU6, ReLU6Options, ReLUOptions,
    Softshrink, SoftshrinkOptions, SquaredReLU, SquaredReLUOptions, Threshold, ThresholdOptions, hardshrink,
    hardsigmoid, hardswish, hardtanh, leaky_relu, relu, relu6, softshrink, squared_relu, threshold,
};
pub use prelu::{PReLU, PReLUOptions};
pub use random::{Dropout, DropoutFuncOptions, DropoutOptions, RReLU, RReLUFuncOptions, RReLUOptions, dropout, rrelu};
pub use sigmoid::{
    LogSigmoid, LogSigmoidOptions, Mish, MishOptions, SiLU, SiLUOptions, Sigmoid, SigmoidOptions, Softplus,
    SoftplusOptions, Softsign, SoftsignOptions, SqrtSoftplus, SqrtSoftplusOptions, Tanh, TanhOptions, Tanhshrink,
    TanhshrinkOptions, logsigmoid, mish, sigmoid, silu, softplus, softsign, sqrt_softplus, tanh, tanhshrink,
};
pub use softmax::{
    LogSoftmax, LogSoftmaxOptions, Softmax, Softmax2d, Softmax2dOptions, SoftmaxOptions, Softmin, SoftminOptions,
    log_softmax, softmax, softmax2d, softmin,
};
