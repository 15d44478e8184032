//! Convolutions over one to three axes, and their two gradients. Tensors have PyTorch's shapes and any layout.
//!
//! `convolution` has the two entry points, which take a `shape`. It chooses the method: `depthwise`, `direct` on the
//! CPU, or `im2col`, which multiplies a matrix of patches. `sweep` cuts the work into blocks for the last two.

pub mod convolution;
mod depthwise;
mod direct;
mod im2col;
pub mod shape;
pub mod sweep;
