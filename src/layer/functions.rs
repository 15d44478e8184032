//! The layers as functions of tensors. Some of these names are also those of candle-nn's constructors.

pub use super::attention::scaled_dot_product_attention;
pub use super::bilinear::bilinear;
pub use super::channel_norm::batch::batch_norm;
pub use super::channel_norm::group::group_norm_of as group_norm;
pub use super::channel_norm::instance::instance_norm;
pub use super::conv::plain::{conv1d, conv2d, conv3d};
pub use super::conv::transposed::{conv_transpose1d, conv_transpose2d, conv_transpose3d};
pub use super::distance::pairwise_distance;
pub use super::dropout::{alpha_dropout, dropout1d, dropout2d, dropout3d};
pub use super::embedding::embedding_of as embedding;
pub use super::flatten::{flatten, unflatten};
pub use super::fold::{col2im, im2col};
pub use super::local_response::local_response_norm;
pub use super::pixel_shuffle::{pixel_shuffle, pixel_unshuffle};
pub use super::pool::{
    adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d, adaptive_max_pool1d, adaptive_max_pool2d,
    adaptive_max_pool3d, avg_pool1d, avg_pool2d, avg_pool3d, max_pool1d, max_pool2d, max_pool3d,
};
pub use super::recurrent::{gru, lstm, rnn};
pub use super::rotary::rotary_embedding;
pub use super::upsample::interpolate;
