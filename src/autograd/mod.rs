//! Backward passes, and what the graph keeps for them.
//!
//! This crate's ops hand their gradients straight to each other, under candle's `loss.backward()` too.

// How it works. candle's `Tensor::backward` can't be replaced, and on every edge it allocates zeros and adds into them.
// So our ops have a graph of their own, and show candle only its shape.
//
// The forward pass:
// - `op`: an op computes its values, makes an `Op` of its inputs, and records its backward closure there.
// - `node`: that makes a `Node`, which owns the closure and so the tensors that it saved. It has an `Edge` for each
//   input: to another node's output, or to a *foreign* tensor (a variable, or the output of one of candle's ops).
// - `proxy`: each node has a one-element tensor, which represents it in candle's graph.
// - `outputs`: the tensor that the op returns has the proxy as its parent. A registry leads from its storage back to
//   the node, so it recognises any `view` of the tensor too.
//
// The backward pass:
// - `gradient`: a closure returns a `Term` for each input, and the terms for one tensor make a `Sum`.
// - `pass`: a `Pass` holds the sums that wait for their nodes, and runs the nodes, the latest first. Each node checks
//   the versions of what it saved, and `stale` does what it can for candle's ops.
// - `backward`: runs the `Pass` directly if the graph has only our ops. Otherwise, and under `loss.backward()`, candle
//   drives: it calls each proxy in its own order, and `candle_pass` finds our `Pass` again at each call.
// - `incremental`: a pass that runs just far enough to finish each gradient that is asked for, for data-parallel
//   training.
//
// Higher derivatives:
// - `grad`: runs a `partial` pass, from one tensor to some others, with recording on. The closures then call our ops,
//   and `recorded_sum` adds their terms, so the gradients have a graph too.
//
// `function` makes an op of a user's two closures. `scope` has `no_grad`, which passes its result through `detach`. `recompute` is PyTorch's `checkpoint`, and `replay`
// repeats its random draws. It repeats the `train_flag` of its first run too.

pub(crate) mod backward;
mod candle_pass;
mod custom_op;
mod detach;
mod dropping;
mod function;
mod grad;
mod gradient;
pub(crate) mod incremental;
#[cfg(feature = "testing")]
pub(crate) mod isolate;
mod node;
mod op;
mod outputs;
mod partial;
mod pass;
mod proxy;
mod recompute;
mod recorded_sum;
mod replay;
mod scope;
mod stale;
mod train_flag;
mod view;

pub use backward::backward;
pub use detach::Detach;
pub use function::custom_op;
pub use grad::{grad, grad_many};
pub use recompute::recompute;
pub use replay::is_recomputing;
pub use scope::no_grad;

pub(crate) use backward::{backward_retaining_graph, check_reached_a_variable};
pub(crate) use gradient::{Gradient, Term, Terms};
pub(crate) use incremental::IncrementalPass;
pub(crate) use node::{Context, Edge};
pub(crate) use op::Op;
pub(crate) use outputs::admit_view;
pub(crate) use partial::terms_of_composition;
pub(crate) use replay::{replayable_key, run_again};
pub(crate) use scope::{is_recording, requires_grad, with_recording};
pub(crate) use train_flag::TrainFlag;
pub(crate) use view::View;
