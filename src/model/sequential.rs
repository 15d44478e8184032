//! Layers applied one after another.

use std::fmt;

use candle_core::{ModuleT, Result, Tensor};

use super::config::{LayerConfig, ModelConfig};
use super::step::{Step, in_given_mode, run};
use crate::autograd::TrainFlag;
use crate::tree::{
    AsLayer, Layer, Member, MemberMut, Mode, Visitor, VisitorMut, display_as_layer, has_ties, register_parameters,
    stored_mode, stored_mode_of,
};

/// Layers applied in order, and named by their positions, as in PyTorch.
///
/// [`ModelConfig`] builds one from a description. Its own ops run any of candle-nn's convolutions that it holds, so
/// their gradients are right.
#[derive(Default)]
pub struct Sequential {
    pub(super) steps: Vec<Box<dyn Step>>,
    mode: Mode,
}

impl Sequential {
    /// An empty one, which returns its input.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a layer at the end.
    pub fn push(&mut self, layer: impl Layer + ModuleT + Clone) {
        register_parameters(&layer);
        self.steps.push(Box::new(layer));
    }

    /// [`push`](Self::push), for chaining.
    #[must_use]
    pub fn with(mut self, layer: impl Layer + ModuleT + Clone) -> Self {
        self.push(layer);
        self
    }

    /// The number of layers.
    pub fn len(&self) -> usize {
        self.steps.len()
    }

    /// Whether there are no layers.
    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    /// The layer at `index`.
    pub fn get(&self, index: usize) -> Option<&dyn Layer> {
        Some(self.steps.get(index)?.as_layer())
    }

    /// The layer at `index`, mutably.
    pub fn get_mut(&mut self, index: usize) -> Option<&mut dyn Layer> {
        Some(self.steps.get_mut(index)?.as_layer_mut())
    }

    /// The forward pass, with each layer in the mode that [`train`](Layer::train) or [`eval`](Layer::eval) stored.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match TrainFlag::current() {
            TrainFlag::Evaluation => self.forward_t(x, false),
            TrainFlag::Default(_) => self.steps.iter().try_fold(x.clone(), |x, step| self.in_stored_mode(&**step, &x)),
        }
    }

    fn in_stored_mode(&self, step: &dyn Step, x: &Tensor) -> Result<Tensor> {
        if let Some(nested) = step.as_layer().downcast_ref::<Self>() {
            // `forward_t` would give all its layers one mode.
            return nested.forward(x);
        }
        let default = step.own_mode().unwrap_or(self.mode.is_training());
        let training = stored_mode_of(step.as_layer()).unwrap_or(default);
        TrainFlag::Default(default).scope(|| run(step, x, training))
    }
}

impl ModuleT for Sequential {
    /// The flag reaches every layer, also through a `Module` or a closure, which candle would drop it at.
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        self.steps.iter().try_fold(x.clone(), |x, step| in_given_mode(&**step, &x, train))
    }
}

impl Layer for Sequential {
    stored_mode!();

    fn visit<'a>(&'a self, visitor: Visitor<'_, 'a>) {
        for (index, step) in self.steps.iter().enumerate() {
            visitor(&index.to_string(), Member::Child(step.as_layer()));
        }
    }

    fn visit_mut(&mut self, visitor: VisitorMut) -> Result<()> {
        for (index, step) in self.steps.iter_mut().enumerate() {
            visitor(&index.to_string(), MemberMut::Child(step.as_layer_mut()))?;
        }
        Ok(())
    }

    fn named_children_mut(&mut self) -> Vec<(String, &mut dyn Layer)> {
        self.steps.iter_mut().enumerate().map(|(index, step)| (index.to_string(), step.as_layer_mut())).collect()
    }

    fn config_record(&self) -> Option<String> {
        serde_json::to_string(&ModelConfig::describing(self)?).ok()
    }
}

impl Clone for Sequential {
    fn clone(&self) -> Self {
        Self { steps: self.steps.iter().map(|step| step.cloned()).collect(), mode: self.mode }
    }
}

display_as_layer!(Sequential);

impl fmt::Debug for Sequential {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl ModelConfig {
    /// The config that builds a model like this one. `None` if it has tied weights, adapters, or a layer of another
    /// kind.
    pub fn describing(model: &Sequential) -> Option<Self> {
        if has_ties(model.as_layer()) {
            return None;
        }
        let layers = model.children().into_iter().map(LayerConfig::describing);
        Some(Self { layers: layers.collect::<Option<_>>()? })
    }
}
