//! Matrices of 4-bit or 8-bit codes.
//!
//! `format` says what their tensors hold, and `weight` keeps those together. `products` multiplies by one, and `launch`
//! hands each `job` to its device.

pub mod format;
pub mod job;
mod launch;
mod products;
pub mod weight;
