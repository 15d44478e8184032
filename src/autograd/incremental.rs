//! A backward pass that gives each variable's gradient as soon as it is whole.

use std::collections::HashMap;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, TensorId};

use super::backward::run_inside_candle;
use super::gradient::Gradient;
use super::node::{Edge, Graph, Serial, ancestors_since};
use super::outputs::edge_of;
use super::pass::Pass;
use super::scope::check_not_made_under_no_grad;
use crate::tensor::Time;

/// It frees the graph as [`backward`](super::backward()) does. Its gradients may have any layout, and share storage.
pub struct IncrementalPass {
    pass: Pass,
    /// For each variable the first op that read it, which is the last to add to its gradient.
    first_readers: HashMap<TensorId, Serial>,
}

impl IncrementalPass {
    /// If one of candle's ops is in the graph, candle drives the pass and can't be stopped, so all of it runs now.
    pub fn begin(loss: &Tensor) -> Result<Self> {
        check_not_made_under_no_grad("backward", loss)?;
        let edge = edge_of(loss)?;
        let mut pass = Pass::new(Graph::Free);
        pass.accumulate(&edge, Gradient::of_loss(loss)?.into())?;
        let mut first_readers = HashMap::new();
        if edge.depends_on_candle_op() {
            return Ok(Self { pass: run_inside_candle(pass, &[edge], Time::default())?, first_readers });
        }
        for node in ancestors_since(0, edge.producer().map(|producer| producer.node.clone())) {
            for input in &node.inputs {
                if let Edge::Foreign(variable) = input {
                    first_readers.entry(variable.id()).or_insert(node.serial);
                }
            }
        }
        Ok(Self { pass, first_readers })
    }

    /// Runs as much of the pass as this gradient needs.
    pub fn take(&mut self, variable: &Tensor) -> Result<Option<Tensor>> {
        if let Some(&serial) = self.first_readers.get(&variable.id()) {
            self.pass.run_back_to(serial)?;
        }
        Ok(self.pass.take(variable)?.map(Gradient::into_tensor))
    }

    pub fn run_all(&mut self) -> Result<()> {
        self.pass.run_all()
    }

    /// The gradients that were not taken.
    pub fn finish(mut self) -> Result<GradStore> {
        self.run_all()?;
        let mut store = GradStore::default();
        for (id, gradient) in self.pass.into_gradients()? {
            store.insert_id(id, gradient.into_tensor());
        }
        Ok(store)
    }
}
