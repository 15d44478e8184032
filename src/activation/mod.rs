//! PyTorch's activations: for each, its options, a module, a function and an [`Activation`] variant.
//!
//! - `piecewise`, `exponential`, `sigmoid` and `gelu` have the elementwise ones, each declared by
//!   `declare::elementwise!`.
//! - `softmax`, `gated`, `prelu` and `random` have the rest, and Dropout.
//! - [`Activation`] is any of them, read from JSON or from a name.
//! - [`Custom`] makes a module of a user's formula.

mod any;
mod custom;
mod declare;
mod exponential;
mod gated;
mod gelu;
mod names;
mod piecewise;
mod prelu;
mod random;
mod sigmoid;
mod softmax;
mod xielu;

// `lib.rs` chooses which of these are public.
pub use any::Activation;
pub use custom::Custom;
pub(crate) use declare::{check_options, module};
pub use exponential::*;
pub use gated::*;
pub use gelu::*;
pub use piecewise::*;
pub use prelu::*;
pub use random::*;
pub use sigmoid::*;
pub use softmax::*;
pub use xielu::*;
