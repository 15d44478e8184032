//! Functions of tensors whose gradients go straight to this crate's other ops.
//!
//! They are twins of the methods of candle's `Tensor`, with the same names and arguments and the tensor first, and
//! convolutions, pools, attention and their kin from `torch.nn.functional`. All have PyTorch's values and gradients.
//! Functions of several tensors broadcast, and take a number for a later [`Operand`]. [`Chain`] has them as methods.
//!
//! # Channels last
//!
//! Convolutions, pools and `interpolate` give PyTorch's shapes, with the channels last in memory. This crate's
//! elementwise functions, norms over channels and `cat` keep that order, so between those nothing is ever
//! transposed. candle's own ops take such a tensor more slowly, and some only after `.contiguous()`. A result with
//! fewer than two spatial sizes above 1, or on Metal, is contiguous.
//!
//! # Views
//!
//! `reshape`, `transpose`, `narrow`, `permute` and their kin share their input's storage. They copy a tracked input
//! that none of this crate's ops made, a view that is already 16 views deep, and a stack of transposed matrices, which
//! candle would misread.

mod candle_methods;
mod chain;
mod random;

pub use chain::{Chain, Chainable};
pub use random::{multinomial, rand, randn};

pub use crate::layer::functions::{
    adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d, adaptive_max_pool1d, adaptive_max_pool2d,
    adaptive_max_pool3d, alpha_dropout, avg_pool1d, avg_pool2d, avg_pool3d, batch_norm, bilinear, col2im,
    conv_transpose1d, conv_transpose2d, conv_transpose3d, conv1d, conv2d, conv3d, dropout1d, dropout2d, dropout3d,
    embedding, flatten, group_norm, gru, im2col, instance_norm, interpolate, local_response_norm, lstm, max_pool1d,
    max_pool2d, max_pool3d, pairwise_distance, pixel_shuffle, pixel_unshuffle, rnn, rotary_embedding,
    scaled_dot_product_attention, unflatten,
};
pub use crate::ops::{
    Operand, PadMode, abs, add, affine, cat, chunk, clamp, contiguous, cos, cosine_similarity, cumsum, div, einsum,
    erf, exp, expand, expm1, flatten_all, flatten_from, flatten_to, flip, fuse, gather, index_add, index_select,
    linear, log, log_sum_exp, log1p, masked_fill, matmul, max, max_all, max_keepdim, maximum, mean, mean_all,
    mean_keepdim, min, min_all, min_keepdim, minimum, mul, narrow, neg, norm, normalize, one_hot, pad, permute, pow,
    powf, recip, repeat, reshape, roll, rsqrt, scatter, scatter_add, sin, sort_last_dim, split, sqr, sqrt, squeeze,
    stack, sub, sum, sum_all, sum_keepdim, t, to_dtype, topk, transpose, tril, triu, unfold, unsqueeze, var,
    var_keepdim, vector_norm, vector_norm_keepdim, where_cond,
};
