//! One backward pass: the gradients that are waiting for their ops.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use candle_core::{Result, Tensor, TensorId};

use super::gradient::{Gradient, Sum, Term};
use super::node::{Edge, Node, Serial};

#[derive(Default)]
pub struct Pass {
    /// Whether each op drops its saved tensors once it has run.
    frees_saved: bool,
    pending: BTreeMap<Serial, PendingNode>,
    /// The gradients of variables and of the outputs of candle's ops.
    foreign: HashMap<TensorId, Sum>,
}

struct PendingNode {
    node: Arc<Node>,
    /// One for each output.
    sums: Vec<Option<Sum>>,
}

impl Pass {
    pub fn new(frees_saved: bool) -> Self {
        Self { frees_saved, ..Self::default() }
    }

    pub fn accumulate(&mut self, edge: &Edge, term: Term) -> Result<()> {
        match edge {
            Edge::NoGrad => Ok(()),
            Edge::Output { producer, index } => self.accumulate_for_output(&producer.node, *index, term),
            Edge::Foreign(tensor) => {
                let sum = Sum::with(self.foreign.remove(&tensor.id()), term)?;
                self.foreign.insert(tensor.id(), sum);
                Ok(())
            }
        }
    }

    pub fn accumulate_for_output(&mut self, node: &Arc<Node>, index: usize, term: Term) -> Result<()> {
        let empty = || PendingNode { node: node.clone(), sums: (0..node.output_count).map(|_| None).collect() };
        let sum = &mut self.pending.entry(node.serial).or_insert_with(empty).sums[index];
        *sum = Some(Sum::with(sum.take(), term)?);
        Ok(())
    }

    /// Runs `node`, whose consumers must all have run, and gives each term with the edge that it belongs to.
    /// A node that no gradient has reached gives none.
    pub fn run_backward<'a>(
        &mut self,
        node: &'a Node,
    ) -> Result<impl Iterator<Item = (&'a Edge, Option<Term>)> + use<'a>> {
        let mut terms = Vec::new();
        if let Some(PendingNode { sums, .. }) = self.pending.remove(&node.serial) {
            let gradients = sums.into_iter().map(|sum| sum.map(Sum::finish).transpose());
            terms = node.run_backward(gradients.collect::<Result<_>>()?, self.frees_saved)?;
        }
        Ok(node.inputs.iter().zip(terms))
    }

    /// Runs `node`, whose consumers must all have run.
    pub fn run(&mut self, node: &Node) -> Result<()> {
        for (edge, term) in self.run_backward(node)? {
            if let Some(term) = term {
                self.accumulate(edge, term)?;
            }
        }
        Ok(())
    }

    /// Runs every node that gradients reach, the latest first. There must be no candle op between them.
    pub fn run_all(&mut self) -> Result<()> {
        self.run_back_to(0)
    }

    /// Runs the nodes that gradients reach, the latest first, down to the one numbered `first`.
    pub fn run_back_to(&mut self, first: Serial) -> Result<()> {
        while let Some((_, latest)) = self.pending.range(first..).next_back() {
            let node = latest.node.clone();
            self.run(&node)?;
        }
        Ok(())
    }

    /// What has reached a foreign tensor so far.
    pub fn take(&mut self, tensor: &Tensor) -> Result<Option<Gradient>> {
        self.foreign.remove(&tensor.id()).map(Sum::finish).transpose()
    }

    /// What has reached each foreign tensor, and has not been taken.
    pub fn into_gradients(self) -> Result<HashMap<TensorId, Gradient>> {
        self.foreign.into_iter().map(|(id, sum)| Ok((id, sum.finish()?))).collect()
    }
}
