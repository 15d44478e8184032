//! Backward passes, and what the graph keeps for them.
//!
//! This crate's ops hand their gradients straight to each other, under candle's `loss.backward()` too.

pub(crate) mod backward;
mod candle_pass;
mod custom_op;
mod dropping;
mod gradient;
#[cfg(feature = "testing")]
pub(crate) mod isolate;
mod node;
mod op;
mod outputs;
mod pass;
mod proxy;
mod recompute;
mod replay;
mod scope;
pub(crate) mod staged;

pub use backward::backward;
pub use recompute::recompute;
pub use replay::is_recomputing;
pub use scope::no_grad;

pub(crate) use backward::{backward_retaining_graph, check_reached_a_variable};
pub(crate) use gradient::{Gradient, Term, Terms};
pub(crate) use op::Op;
pub(crate) use replay::replayable_key;
pub(crate) use scope::{creates_graph, requires_grad};
pub(crate) use staged::StagedPass;
