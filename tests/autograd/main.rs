//! The graph: how gradients travel, what is kept for them, and what is left afterwards.
//!
//! These have a process of their own, because they count allocations.

#[path = "../common/mod.rs"]
mod common;

mod buckets;
mod buffers;
mod candle_contract;
mod depth;
mod derivatives;
mod faults;
mod functions;
mod grad;
mod memory;
mod passes;
mod probe;
mod random_graphs;
mod random_programs;
mod recomputation;
mod stale;

use anyhow::{Context, Result};
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Shape, Tensor, Var};
use candle_layers::{Generator, Linear, LinearOptions, autograd};

const CPU: &Device = &Device::Cpu;

type Backward = fn(&Tensor) -> candle_core::Result<GradStore>;

/// candle's pass and ours. Only the first leaves the graph whole.
const PASSES: [(&str, Backward); 2] =
    [("loss.backward()", Tensor::backward), ("autograd::backward", autograd::backward)];

fn variable(values: &Tensor) -> Tensor {
    Var::from_tensor(values).unwrap().into_inner()
}

fn random_variable(shape: impl Into<Shape>, seed: u64) -> Tensor {
    variable(&common::random(shape, seed))
}

fn linear(inputs: usize, outputs: usize, seed: u64) -> Linear {
    LinearOptions::new(inputs, outputs).build(DType::F32, CPU, &mut Generator::new(seed)).unwrap()
}

fn tanh(x: &Tensor) -> candle_core::Result<Tensor> {
    candle_layers::tanh(x, Default::default())
}

/// The gradient of the sum, as a tensor that can be differentiated again.
fn derivative(y: &Tensor, x: &Tensor) -> candle_core::Result<Tensor> {
    autograd::grad(y, [x]).map(|[gradient]| gradient)
}

fn gradient(gradients: &GradStore, variable: &Tensor) -> Result<Vec<f64>> {
    gradients.get(variable).map(common::values).context("a variable has no gradient")
}
