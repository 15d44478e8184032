//! Turns formulas into kernels, runs them on any device and joins them to autograd.
//!
//! Nothing here knows an activation by name.

mod basic;
mod cpu;
mod dual;
mod formula;
mod geometry;
#[cfg(any(test, feature = "cuda", feature = "metal"))]
mod gpu;
mod launch;
mod math;
mod node;
mod noise;
mod program;
mod real;
mod shortcut;
mod storage;

pub(crate) use basic::{add, cast, sum_columns, sum_partials, sum_rows};
pub(crate) use cpu::matmul;
pub use formula::Formula;
pub(crate) use formula::{Unary, UnaryKernels};
pub(crate) use launch::{Launch, check_float, check_same_dtype, compute_dtype};
pub use node::isolate_backward;
pub(crate) use node::{keeps_backward_graph, record};
pub(crate) use program::{Kernel, Map, Row, RowMap, pass};
pub use real::Real;
pub(crate) use real::{Decay, polynomial, scaled_normal_density, times};
pub(crate) use shortcut::backward;
pub(crate) use storage::{Fresh, convert, overwrite, storage_address, transfer};

#[cfg(test)]
mod tests;
