//! Scaled dot-product attention and its gradients, in memory that is linear in the length.
//!
//! `job` describes one call. `method` computes it by the CPU's tiles, or by `chunked`: `formulas` between matrix
//! products.

mod chunked;
mod formulas;
pub(super) mod job;
mod method;

pub use job::{Attention, Band, Dropout, Gradients, Inputs, MAX_LENGTH, NAME};
