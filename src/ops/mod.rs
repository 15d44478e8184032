//! Differentiable functions of tensors.

mod arithmetic;
mod cat;
mod channel_norm;
mod conv;
mod deferred;
mod gated;
mod linear;
mod mask;
mod norm;
mod norm_formulas;
mod pair;
mod prelu;
mod softmax;
mod spatial;
mod unary;
mod views;
mod window;

pub use arithmetic::{add, mul};
pub use cat::cat;
pub(crate) use channel_norm::{ChannelNorm, Running};
pub(crate) use conv::conv;
pub use deferred::defer_checks;
pub(crate) use deferred::{Check, is_deferred};
pub(crate) use gated::Gate;
pub(crate) use linear::linear;
pub(crate) use mask::mask;
pub(crate) use norm::Normalisation;
pub(crate) use pair::PairGradients;
pub use prelu::prelu;
pub(crate) use softmax::{LOG_SOFTMAX, SOFTMAX, below_max};
pub(crate) use spatial::{unfit, with_batch};
pub(crate) use unary::{Unary, UnaryKernels};
pub use views::{narrow, reshape, transpose};
pub(crate) use window::{blend, window_max};
