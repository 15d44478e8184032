//! The model families of candle-transformers, at small sizes.
//!
//! The files in `small/` build them. They are compiled once for each build of candle-transformers.

#![allow(clippy::duplicate_mod)]

pub mod inputs;

use candle_core::{Result, Tensor};
use candle_layers::nn::VarBuilder;

/// Builds a model, and gives its output for a fixed input.
pub type Run = fn(VarBuilder<'static>) -> Result<Tensor>;
pub type Families = Vec<(&'static str, Run)>;

/// It makes a closure a [`Run`].
fn family(name: &'static str, run: Run) -> (&'static str, Run) {
    (name, run)
}

#[path = "."]
pub mod ported {
    use ::ported::models;
    pub mod small;
}

#[path = "."]
pub mod stock {
    use ::stock::models;
    pub mod small;
}
