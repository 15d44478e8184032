//! Joins kernels' outputs to candle's graph, and runs backward passes.

mod node;
mod second_order;
mod shortcut;

pub use node::isolate_backward;
pub(crate) use node::{record, record_differentiable, record_final};
pub(crate) use second_order::keeps_backward_graph;
pub(crate) use shortcut::backward;
