//! [`candle_layers::nn`] as a crate. One line of `Cargo.toml` then ports every file of a package:
//!
//! ```toml
//! candle-nn = { package = "candle-layers-nn", path = "../candle-layers/nn" }
//! ```

pub use candle_layers::nn::*;
