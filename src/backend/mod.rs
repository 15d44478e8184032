//! Compiles formulas into kernels, and runs them on any device. Autograd sees none of it.

mod basic;
mod cpu;
mod geometry;
#[cfg(any(test, feature = "cuda", feature = "metal"))]
mod gpu;
mod job;
mod kernel;
mod launch;
mod matmul;
mod panic;
#[cfg(test)]
mod tests;

pub(crate) use basic::{add, cast, sum_columns, sum_partials, sum_rows};
pub(crate) use job::MAX_OPTIONS;
pub(crate) use kernel::Kernel;
pub(crate) use launch::Launch;
pub(crate) use matmul::{affine, library_product, product};
