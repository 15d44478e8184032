//! Differentiable functions of tensors.

mod arithmetic;
mod cat;
mod deferred;
mod gated;
mod linear;
mod norm;
mod norm_formulas;
mod pair;
mod prelu;
mod softmax;
mod unary;
mod views;

pub use arithmetic::{add, mul};
pub use cat::cat;
pub use deferred::defer_checks;
pub(crate) use deferred::{Check, is_deferred};
pub(crate) use gated::Gate;
pub(crate) use linear::linear;
pub(crate) use norm::Normalisation;
pub(crate) use pair::PairGradients;
pub use prelu::prelu;
pub(crate) use softmax::{LOG_SOFTMAX, SOFTMAX, below_max};
pub(crate) use unary::{Unary, UnaryKernels};
pub use views::{narrow, reshape, transpose};
