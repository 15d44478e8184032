//! An outside program that shows that programs written from the documentation of a release keep working.
//!
//! The manual's programs and the samples in `tests/data/format-1` are the main record of that promise. A release adds
//! here only the documented names and calls that those don't cover. If this stops compiling or passing, the crate has
//! broken its users, and the crate is what must change.
//!
//! Expected values come from mathematics. It may depend only on candle-core, candle-nn, serde_json and this crate.

#![allow(deprecated, reason = "a deprecated name must still work")]

mod activations;
mod layers;
mod names;
mod training;
mod tree;

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_layers::{Linear, parallel};

const CPU: &Device = &Device::Cpu;

fn main() -> Result<()> {
    parallel::run(training::as_one_rank)?; // before any tensor op
    let folder = std::env::temp_dir().join(format!("candle-layers-released-{}", std::process::id()));
    std::fs::create_dir_all(&folder)?;
    names::spellings();
    activations::run()?;
    layers::run()?;
    tree::run(&folder)?;
    training::run(&folder)?;
    Ok(std::fs::remove_dir_all(folder)?)
}

fn vector(values: &[f64]) -> Tensor {
    Tensor::new(values, CPU).unwrap()
}

fn matrix<const ROWS: usize, const COLUMNS: usize>(rows: [[f64; COLUMNS]; ROWS]) -> Tensor {
    Tensor::new(&rows, CPU).unwrap()
}

fn variable(tensor: Tensor) -> Tensor {
    Var::from_tensor(&tensor).unwrap().into_inner()
}

/// A layer with the weight (1, 2) and the bias 5.
fn line() -> Linear {
    Linear::new(variable(matrix([[1.0, 2.0]])), Some(variable(vector(&[5.0]))))
}

#[track_caller]
fn close(tensor: &Tensor, expected: &[f64]) {
    let found: Vec<f64> = tensor.to_dtype(DType::F64).unwrap().flatten_all().unwrap().to_vec1().unwrap();
    let agrees = found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-6);
    assert!(agrees, "{found:?} is not {expected:?}");
}
