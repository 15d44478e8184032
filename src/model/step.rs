//! A layer that a `Sequential` can hold, and how it is called in a mode.

use candle_core::{ModuleT, Result, Tensor};

use crate::autograd::{TrainFlag, requires_grad};
use crate::config::{Checked, Invalid};
use crate::layer::{Embedding, forward_of_candle_conv};
use crate::tensor::is_half;
use crate::tree::{Layer, has_training_layer, was_put_in_evaluation};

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

/// The forward pass with a flag that reaches every layer, also through a `Module` or a closure.
pub fn in_given_mode(step: &dyn Step, x: &Tensor, training: bool) -> Result<Tensor> {
    let run = |step| TrainFlag::given(training).scope(|| run(step, x, training));
    let layer = step.as_layer();
    let is_in_other_mode = if training { was_put_in_evaluation(layer) } else { has_training_layer(layer) };
    if !is_in_other_mode {
        return run(step);
    }
    // A user's layer may read a mode of its own, or call its children on other threads.
    let mut switched = step.cloned();
    switched.set_training(training);
    run(&*switched)
}

/// `forward_t`, by our own ops where the layer is one of candle-nn's whose gradient would be wrong.
pub fn run(step: &dyn Step, x: &Tensor, training: bool) -> Result<Tensor> {
    let layer = step.as_layer();
    if let Some(embedding) = layer.downcast_ref::<candle_nn::Embedding>()
        && is_half(embedding.embeddings().dtype())
        && requires_grad(embedding.embeddings())
    {
        // candle's sums a half type's gradient in that type.
        return Embedding::from(embedding.clone()).forward_t(x, training);
    }
    forward_of_candle_conv(layer, x).unwrap_or_else(|| step.forward_t(x, training))
}
