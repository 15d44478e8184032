//! Functions of tensors whose gradients go straight to this crate's other ops.
//!
//! They are convolutions, pools, attention and their kin from `torch.nn.functional`, and arithmetic and views that give
//! the values of candle's own. Going back, each of those would cost a tensor of zeros and a sum.
//!
//! # Channels last
//!
//! Convolutions, pools and `interpolate` give PyTorch's shapes, with the channels last in memory. This crate's
//! activations, norms over channels, `add`, `mul` and `cat` keep that order, so between those nothing is ever
//! transposed. candle's own ops take such a tensor more slowly, and some only after `.contiguous()`. A result with
//! fewer than two spatial sizes above 1, or on Metal, is contiguous.
//!
//! # Views
//!
//! `reshape`, `transpose` and `narrow` share their input's storage. They copy a tracked input that none of this crate's
//! ops made, a view that is already 16 views deep, and a stack of transposed matrices, which candle would misread.

pub use crate::layer::functions::{
    adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d, avg_pool1d, avg_pool2d, avg_pool3d, batch_norm,
    conv_transpose1d, conv_transpose2d, conv_transpose3d, conv1d, conv2d, conv3d, dropout2d, embedding, flatten,
    group_norm, gru, instance_norm, interpolate, lstm, max_pool1d, max_pool2d, max_pool3d, rotary_embedding,
    scaled_dot_product_attention, unflatten,
};
pub use crate::ops::{add, cat, mul, narrow, reshape, transpose};
