//! PyTorch's activations: for each, its options, a module, a function and an [`Activation`] variant.

mod any;
mod custom;
mod declare;
mod exponential;
mod gated;
mod gelu;
mod gradient_check;
mod names;
mod piecewise;
mod prelu;
mod random;
mod sigmoid;
mod softmax;

pub use any::Activation;
use candle_core::{Result, Tensor, bail};
pub use custom::Custom;
pub use exponential::*;
pub use gated::*;
pub use gelu::*;
pub use gradient_check::check_gradient;
pub use piecewise::*;
pub use prelu::*;
pub use random::*;
pub use sigmoid::*;
pub use softmax::*;

/// Counts a negative `dim` from the end. As in PyTorch, a scalar has the dimensions 0 and -1.
fn resolve_dim(name: &str, x: &Tensor, dim: isize) -> Result<usize> {
    let rank = x.rank().max(1) as isize;
    if !(-rank..rank).contains(&dim) {
        bail!("{name}: dim {dim} is out of range for shape {:?}", x.dims())
    }
    Ok(dim.rem_euclid(rank) as usize)
}
