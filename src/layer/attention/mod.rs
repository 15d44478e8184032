//! Attention, and the transformer layers around it.

mod block;
mod decoder;
mod encoder;
mod function;
mod masks;
mod multihead;
mod projections;
mod stacks;
mod transformer;

pub use decoder::{TransformerDecoderLayer, TransformerDecoderLayerOptions};
pub use encoder::{TransformerEncoderLayer, TransformerEncoderLayerOptions};
pub use function::{AttentionOptions, CausalAlignment, scaled_dot_product_attention};
pub use masks::AttentionMasks;
pub use multihead::{MultiheadAttention, MultiheadAttentionOptions};
pub use stacks::{TransformerDecoder, TransformerDecoderOptions, TransformerEncoder, TransformerEncoderOptions};
pub use transformer::{Transformer, TransformerOptions};
