//! A chain of layers, and the config that describes one.

mod build;
mod check;
mod config;
mod read;
mod sequential;
mod shapes;

pub use config::{LayerConfig, ModelConfig};
pub use sequential::Sequential;
