//! Convolutions over one to three axes, and their two gradients. Tensors have PyTorch's shapes and any layout.

pub mod convolution;
mod depthwise;
mod direct;
mod gathered;
pub mod shape;
pub mod sweep;
