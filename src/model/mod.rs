//! A chain of layers, and the config that describes one.

mod build;
mod check;
mod config;
mod pretrained;
mod read;
mod sequential;
mod shapes;

pub use config::{LayerConfig, ModelConfig};
pub use pretrained::build_and_load;
pub use sequential::Sequential;
