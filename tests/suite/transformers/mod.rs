//! Attention, embeddings and the layers around them.

mod attention;
mod embeddings;
mod exact;
mod head;
mod layers;
mod pytorch;

use candle_core::{DType, Shape, Tensor, Var};

use crate::CPU;
use crate::common::{random, vector};

fn variable(values: &[f64], shape: impl Into<Shape>, dtype: DType) -> Tensor {
    Var::from_tensor(&vector(values, CPU, dtype).reshape(shape.into()).unwrap()).unwrap().into_inner()
}

fn random_variable(shape: impl Into<Shape>, seed: u64) -> Tensor {
    Var::from_tensor(&random(shape, seed)).unwrap().into_inner()
}
