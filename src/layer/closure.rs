//! A closure as a layer.

use std::sync::Arc;

use candle_core::{Module, Result, Tensor};

use crate::autograd::TrainFlag;
use crate::tree::{Layer, display_as_layer};

/// Puts a function with no state, such as a reshape, into a [`Sequential`](crate::Sequential).
///
/// The tree can't see tensors that the function has captured, so the layer is not serialisable.
#[derive(Clone)]
pub struct Functional(Arc<dyn Module + Send + Sync>);

impl Functional {
    /// A layer that calls `function`.
    pub fn new(function: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static) -> Self {
        Self(Arc::new(function))
    }

    /// Calls the function, with the layers that it has captured in this mode. One that was put in evaluation stays so.
    /// candle's `ModuleT` would drop the flag.
    pub fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        TrainFlag::given(train).scope(|| self.0.forward(x))
    }
}

impl Module for Functional {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0.forward(x)
    }
}

impl Layer for Functional {
    fn is_serializable(&self) -> bool {
        false
    }
}

display_as_layer!(Functional);

impl std::fmt::Debug for Functional {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}
