//! Modules, a file to each family.
//!
//! Each has options, implements `Layer` and a forward pass, and computes through `ops`. `functions` lists their forms
//! in `functional`. `outline` lets a config check shapes before any layer is built, `parameter` makes new weights, and
//! `candle_nn_layers` puts candle-nn's own layers in the tree.

mod attention;
mod candle_nn_layers;
mod channel_norm;
mod closure;
mod conv;
mod declare;
mod dropout2d;
mod embedding;
mod flatten;
pub mod functions;
mod linear;
mod norm;
pub(crate) mod outline;
mod parameter;
mod pool;
mod recurrent;
mod rotary;
mod upsample;

// `lib.rs` chooses which of these are public.
pub use attention::*;
pub use channel_norm::*;
pub use closure::Functional;
pub use conv::*;
pub use dropout2d::*;
pub use embedding::*;
pub use flatten::*;
pub use linear::*;
pub use norm::*;
pub(crate) use parameter::fresh_copy;
pub use pool::*;
pub use recurrent::*;
pub use rotary::*;
pub use upsample::*;
