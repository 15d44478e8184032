//! Scaled dot-product attention and its gradients, in memory that is linear in the length.

mod chunked;
mod formulas;
pub(super) mod job;
mod method;

pub use job::{Attention, Band, Drops, Gradients, Inputs, MAX_LENGTH, NAME};
