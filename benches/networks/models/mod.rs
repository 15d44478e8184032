//! Six networks and their losses, written as users would. `networks_twins.py` has PyTorch's, op for op and with the
//! same names. `tests/suite/networks.rs` compares their gradients.

mod convnext;
mod dino;
mod experts;
mod graph_attention;
mod parts;
mod policy;
mod unet;

use std::collections::HashMap;

use candle_core::{Result, Tensor};
use candle_layers::Layer;
use serde::{Deserialize, Serialize};

pub use convnext::ConvNeXt;
pub use dino::Dino;
pub use experts::Experts;
pub use graph_attention::GraphAttention;
pub use parts::Parts;
pub use policy::Policy;
pub use unet::UNet;

const CLASSES: usize = 10;

/// The inputs of a step, by name.
pub type Batch = HashMap<String, Tensor>;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Size {
    pub width: usize,
    pub depth: usize,
}

pub trait Network: Layer + Sized {
    fn new(size: Size, parts: &mut Parts) -> Result<Self>;

    fn loss(&self, batch: &Batch) -> Result<Tensor>;
}
