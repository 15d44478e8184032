//! Modules, a file to each family.
//!
//! Each has options, implements `Layer` and a forward pass, and computes through `ops`. `functions` lists their forms
//! in `functional`. `outline` lets a config check shapes before any layer is built, `parameter` makes new weights, and
//! `candle_nn_layers` puts candle-nn's own layers in the tree.

pub(crate) mod adapter;
mod attention;
mod bilinear;
mod candle_nn_layers;
mod channel_norm;
mod closure;
mod conv;
mod declare;
mod distance;
mod dropout;
mod embedding;
mod embedding_bag;
mod flatten;
mod fold;
pub mod functions;
mod linear;
mod local_response;
mod matrix;
mod norm;
pub(crate) mod outline;
mod pad;
mod parameter;
mod pixel_shuffle;
mod pool;
mod recurrent;
mod rotary;
mod unpool;
mod upsample;

// `lib.rs` chooses which of these are public.
pub use attention::*;
pub use bilinear::*;
pub use channel_norm::*;
pub use closure::Functional;
pub use conv::*;
pub use distance::*;
pub use dropout::*;
pub use embedding::*;
pub use embedding_bag::*;
pub use flatten::*;
pub use fold::*;
pub use linear::*;
pub use local_response::*;
pub use matrix::*;
pub use norm::*;
pub use pad::*;
pub(crate) use parameter::fresh_copy;
pub use pixel_shuffle::*;
pub use pool::*;
pub use recurrent::*;
pub use rotary::*;
pub use unpool::*;
pub use upsample::*;
