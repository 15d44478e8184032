//! A chain of layers, and the config that describes one.
//!
//! - [`Sequential`] is the chain. [`ModelConfig`] describes it, with a [`LayerConfig`] for each layer.
//! - A config is `read`, its limits are enforced by `check` and its shapes by `shapes`, and then `build` makes the
//!   model.
//! - [`build_and_load`] builds any model without drawing the weights that its checkpoint has.

mod build;
mod check;
mod config;
mod options;
mod pretrained;
mod read;
mod sequential;
mod shapes;
mod step;

pub use config::{LayerConfig, ModelConfig};
pub use pretrained::build_and_load;
pub(crate) use pretrained::build_for;
pub use sequential::Sequential;
pub use step::in_given_mode;
