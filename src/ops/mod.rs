//! Differentiable functions of tensors.
//!
//! Each checks its inputs, launches the kernels of `backend`, and records its backward pass with `autograd`. Layers,
//! activations and losses are made of them. `arithmetic` is a short example.
//!
//! Under `autograd::grad` a backward pass is recorded too. A simple op writes its backward pass in these same ops, which
//! record nothing otherwise. A fused one names a `composition` of them, and a `linear_map` needs only its transpose.
//!
//! The tensor functions rest on five mechanisms: `map`, the reductions of `broadcast`, `scan`, `places` and `matmul`.
//!
//! [`defer_checks`] puts off the checks of values, which would make the host wait for a GPU.

mod alignments;
mod arithmetic;
mod attention;
mod axes;
mod bags;
mod broadcast;
mod cat;
mod channel_norm;
mod compare;
mod composition;
mod conv;
mod deferred;
mod dtype;
mod einsum;
mod embedding;
mod extremes;
mod faults;
mod gated;
mod indexing;
mod indices;
mod integers;
mod linear;
mod linear_map;
mod low_rank;
mod map;
mod mask;
mod math;
mod matmul;
mod norm;
mod norm_formulas;
mod operand;
mod pad;
mod pair;
mod patches;
mod places;
mod prelu;
mod quotient;
mod rearrange;
mod recurrence;
mod rotary;
mod scan;
mod select;
mod shapes;
mod softmax;
mod sort;
mod spatial;
mod step_checks;
mod sums;
mod unary;
mod vector_norm;
mod views;
mod weight;
mod window;

pub use alignments::Lattice;
pub use arithmetic::{add, affine, common_shape, mul, mul_as, neg, scale, sub};
pub use attention::{AttentionCall, check_mask};
pub use bags::Bags;
pub use broadcast::{quotient_of_sum, sum_along, sum_to};
pub use cat::cat;
pub use channel_norm::{ChannelNorm, Running};
pub use compare::{compare, is_equal};
pub use composition::fused_op;
pub use conv::conv;
pub use deferred::{defer_checks, is_deferred, read_scalars};
pub use dtype::{to_dtype, widen};
pub use einsum::einsum;
pub use embedding::{Lookup, MAX_EMBEDDINGS, padding_row};
pub use extremes::{log_sum_exp, max, max_all, max_keepdim, min, min_all, min_keepdim};
pub use faults::Check;
pub use gated::Gate;
pub use indexing::{gather, index_add, index_select, one_hot, scatter, scatter_add};
pub use indices::{IndexNames, Indices, MAX_EXACT_INDEX, is_ignored, padding_id};
pub use linear::{check_linear, linear, linear_by};
pub use linear_map::{LinearMap, backward_of};
pub use low_rank::{Update, updated_linear, updated_weight};
pub use map::fuse;
pub use mask::mask;
pub use math::{abs, cos, erf, exp, expm1, log, log1p, powf, recip, rsqrt, sin, sqr, sqrt};
pub use matmul::matmul;
pub use norm::Normalisation;
pub use operand::{Argument, Operand};
pub use pad::{PadMode, pad};
pub use patches::{add_patches, patches};
pub use prelu::prelu;
pub use quotient::{div, number_over, pow};
pub use rearrange::{flip, repeat, roll, unfold};
pub use recurrence::{Cell, CellState, GruCell, Lengths, LstmCell, Recurrence, RecurrentWeights, RnnCell};
pub use rotary::{MAX_ROTARY_SIZE, Rotation};
pub use scan::cumsum;
pub use select::{clamp, masked_fill, maximum, minimum, tril, triu, where_cond};
pub use shapes::{chunk, expand, flatten_all, flatten_from, flatten_to, split, squeeze, stack, t, unsqueeze};
pub use softmax::{LOG_SOFTMAX, SOFTMAX, below_max};
pub use sort::{sort_last_dim, topk};
pub use spatial::{add_batch, remove_added_batch, unfit, with_batch};
pub use step_checks::StepChecks;
pub use sums::{mean, mean_all, mean_keepdim, sum, sum_all, sum_keepdim, var, var_keepdim};
pub use unary::{Unary, UnaryKernels};
pub use vector_norm::{cosine_along, cosine_similarity, distances, norm, normalize, vector_norm, vector_norm_keepdim};
pub use views::{contiguous, narrow, permute, reshape, transpose};
pub use weight::save_weight;
pub use window::{blend, unpool, window_max, window_max_with_indices};
