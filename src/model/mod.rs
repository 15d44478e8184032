//! A chain of layers, and the config that describes one.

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
pub use sequential::Sequential;
