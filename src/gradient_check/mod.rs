//! Compares backward passes with finite differences.
//!
//! - [`check_gradient`] takes a small function, element by element.
//! - [`check_gradients`] takes a whole model. `probe` moves its weights and measures the loss, and `model` decides from
//!   that which parameters go in the [`GradientReport`].

mod function;
mod model;
mod probe;
mod report;

pub use function::check_gradient;
pub use model::check_gradients;
pub use report::GradientReport;
