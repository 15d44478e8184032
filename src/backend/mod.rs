//! Compiles formulas into kernels, and runs them on any device. Autograd sees none of it.

mod basic;
mod cpu;
mod dispatch;
mod geometry;
#[cfg(any(test, feature = "cuda", feature = "metal"))]
mod gpu;
mod job;
mod kernel;
mod launch;
mod matmul;
mod panic;
mod signature;
#[cfg(any(test, feature = "cuda", feature = "metal"))]
mod stand_in;
mod sums;
#[cfg(test)]
mod tests;

pub(crate) use basic::{add, add_into, cast, concatenate, mul, reshaped};
pub use dispatch::compile_kernels;
pub(crate) use kernel::Kernel;
pub(crate) use launch::Launch;
pub(crate) use matmul::{add_product_into, matmul, product, stock_matmul};
pub(crate) use signature::MAX_OPTIONS;
pub(crate) use sums::{sum_columns, sum_partials, sum_rows, sum_to_shape};
