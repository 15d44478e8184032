//! Trains a model, and keeps the record of it.

// The `recipe` and the `adapters` are the flags that decide the result. `run` loops over each `step`, and writes the
// `metrics` and their `plot`.

mod adapters;
mod dump;
mod interrupt;
mod metrics;
mod plot;
mod recipe;
mod run;
mod step;

pub use recipe::Recipe;
pub use run::{Progress, Reports, Training};
