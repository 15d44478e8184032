//! Differentiable functions of tensors.
//!
//! Each checks its inputs, launches the kernels of `backend`, and records its backward pass with `autograd`. Layers,
//! activations and losses are made of them. `arithmetic` is a short example.
//!
//! Under `autograd::grad` a backward pass is recorded too. A simple op writes its backward pass in these same ops, which
//! record nothing otherwise. A fused one names a `composition` of them, and a `linear_map` needs only its transpose.
//!
//! [`defer_checks`] puts off the checks of values, which would make the host wait for a GPU.

mod arithmetic;
mod attention;
mod broadcast;
mod cat;
mod channel_norm;
mod composition;
mod conv;
mod deferred;
mod embedding;
mod gated;
mod indices;
mod linear;
mod linear_map;
mod low_rank;
mod mask;
mod matmul;
mod norm;
mod norm_formulas;
mod pair;
mod prelu;
mod recurrence;
mod rotary;
mod softmax;
mod spatial;
mod unary;
mod views;
mod window;

pub use arithmetic::{add, mul, mul_as, scale};
pub use attention::{AttentionCall, check_mask};
pub use broadcast::{sum_along, sum_to, to_dtype};
pub use cat::cat;
pub use channel_norm::{ChannelNorm, Running};
pub use composition::fused_op;
pub use conv::conv;
pub use deferred::{Check, defer_checks, is_deferred};
pub use embedding::{Lookup, MAX_EMBEDDINGS, padding_row};
pub use gated::Gate;
pub use indices::{IndexNames, Indices, MAX_EXACT_INDEX, is_ignored};
pub use linear::{check_linear, linear};
pub use linear_map::{LinearMap, backward_of};
pub use low_rank::{Update, updated_linear, updated_weight};
pub use mask::mask;
pub use norm::Normalisation;
pub use prelu::prelu;
pub use recurrence::{Cell, GruCell, LstmCell, Recurrence, RecurrentWeights};
pub use rotary::{MAX_ROTARY_SIZE, Rotation};
pub use softmax::{LOG_SOFTMAX, SOFTMAX, below_max};
pub use spatial::{unfit, with_batch};
pub use unary::{Unary, UnaryKernels};
pub use views::{narrow, permute, reshape, transpose};
pub use window::{blend, window_max};
