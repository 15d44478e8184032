//! Attention in f32, a tile of keys against a strip of queries at a time.
//!
//! A tile's scores have a row for each key, so a vector's lanes are queries and the softmax never sums across them.
//! Heads are read where they lie, a tile at a time.

mod backward;
mod block;
mod forward;
mod masking;
mod passes;
mod schedule;
mod tiling;

pub use backward::add_attention_gradients;
pub use forward::attend;
