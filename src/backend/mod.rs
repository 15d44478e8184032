//! Compiles formulas into kernels, and runs them on any device. Autograd sees none of it.

pub(crate) mod attention;
mod basic;
pub(crate) mod collective;
mod conv;
mod cpu;
mod dispatch;
mod finite;
mod formula_work;
mod geometry;
#[cfg(any(test, feature = "cuda", feature = "metal"))]
mod gpu;
mod job;
mod kernel;
mod launch;
mod lookup;
mod matmul;
mod panic;
mod pick;
mod rotate;
mod signature;
#[cfg(any(test, feature = "cuda", feature = "metal"))]
mod stand_in;
mod sums;
#[cfg(test)]
mod tests;
mod window;
mod work;

pub(crate) use basic::{
    add, add_into, cast, channels_last, concatenate, dense, filled, fresh_filled, mul, mul_into, reshaped, scaled,
};
pub(crate) use conv::convolution::{convolve, correlate};
pub(crate) use conv::shape::{ConvShape, Direction};
pub(crate) use cpu::{FormulaLength, side_by_side};
pub use dispatch::compile_kernels;
pub(crate) use finite::{first_not_finite, number_of_first_not_finite};
pub(crate) use kernel::Kernel;
pub(crate) use launch::Launch;
pub(crate) use lookup::{flat_indices, select_rows, sum_by_row};
pub(crate) use matmul::{
    add_large_product_into, add_product_into, matmul, product, stock_matmul, sum_of_products, symmetric_product,
    unrounded_product,
};
pub(crate) use pick::Choice;
pub(crate) use rotate::rotate;
pub(crate) use signature::MAX_OPTIONS;
pub(crate) use sums::{sum_all, sum_columns, sum_partials, sum_rows, sum_to_shape, total};
pub(crate) use window::axis::{Axis, Border, Divisor, MAX_EXTENT, Rule, Slide, Stretch};
pub(crate) use window::launch::Window;
pub(crate) use window::table::Rows;
