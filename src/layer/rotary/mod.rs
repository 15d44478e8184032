//! Rotary position embeddings.

mod layer;
mod tables;

pub use layer::{RotaryEmbedding, RotaryEmbeddingFuncOptions, RotaryEmbeddingOptions, rotary_embedding};
