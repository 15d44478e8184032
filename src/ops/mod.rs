//! Differentiable functions of tensors.

pub(crate) mod fused;
mod gated;
mod norm;
mod prelu;
mod softmax;
mod unary;

pub(crate) use fused::Stage;
pub(crate) use gated::Gate;
pub(crate) use norm::Normalisation;
pub use prelu::prelu;
pub(crate) use softmax::{LOG_SOFTMAX, SOFTMAX, below_max, normalise};
pub(crate) use unary::{Unary, UnaryKernels};
