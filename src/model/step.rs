//! A layer that a `Sequential` can hold.

use candle_core::{ModuleT, Result};

use crate::config::{Checked, Invalid};
use crate::tree::Layer;

/// A layer with a forward pass of one tensor.
pub trait Step: Layer + ModuleT {
    fn cloned(&self) -> Box<dyn Step>;
}

impl<L: Layer + ModuleT + Clone> Step for L {
    fn cloned(&self) -> Box<dyn Step> {
        Box::new(self.clone())
    }
}

/// A layer that a config has built, or the reason why it couldn't.
pub fn boxed(layer: Result<impl Step>) -> Checked<Box<dyn Step>> {
    Ok(Box::new(layer.map_err(Invalid::new)?))
}
