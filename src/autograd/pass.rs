//! One backward pass: the gradients that are waiting for their ops.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use candle_core::{Result, Tensor, TensorId};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::gradient::{Gradient, Sum, Term};
use super::node::{Edge, Graph, Node, OutputId, Serial};
use super::recorded_sum::recorded_sum;
use crate::backend::fresh_filled;

type EdgeFilter = dyn Fn(&Edge) -> bool + Send;

/// How far a pass to some chosen tensors goes.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Reach {
    /// Through one of them to another that it was computed from.
    #[default]
    ThroughInputs,
    /// To them, whatever they were computed from.
    ToInputs,
}

#[derive(Default)]
pub struct Pass {
    graph: Graph,
    /// Which edges get their gradients. Without it, all do.
    wanted: Option<Box<EdgeFilter>>,
    pending: BTreeMap<Serial, PendingNode>,
    /// The gradients of variables and of the outputs of candle's ops.
    foreign: FxHashMap<TensorId, Total>,
    /// The gradients of some outputs, which stay once their nodes have run.
    retained: FxHashMap<OutputId, Option<Tensor>>,
    reach: Reach,
}

struct PendingNode {
    node: Arc<Node>,
    /// One for each output.
    totals: SmallVec<[Option<Total>; 1]>,
}

/// The terms that have reached one tensor.
enum Total {
    /// Only `Term::Zero`, for a tensor like this one.
    Zero(Tensor),
    Summed(Sum),
    /// In a recorded pass they become the inputs of one op.
    Listed(Vec<Term>),
}

impl Total {
    fn with(earlier: Option<Self>, term: Term, graph: Graph) -> Result<Self> {
        let term = match term {
            // A product reads saved tensors, which are checked only now.
            Term::Product { .. } if graph == Graph::Create => term.evaluate()?.into(),
            _ if graph == Graph::Create => term,
            _ => term.detached(),
        };
        Ok(match earlier {
            Some(Self::Listed(mut terms)) => {
                terms.push(term);
                Self::Listed(terms)
            }
            Some(Self::Summed(sum)) => Self::Summed(Sum::with(Some(sum), term)?),
            _ if graph == Graph::Create => Self::Listed(vec![term]),
            _ => Self::Summed(Sum::with(None, term)?),
        })
    }

    fn finish(self) -> Result<Gradient> {
        match self {
            Self::Zero(like) => Ok(fresh_filled(0.0, like.shape().clone(), like.dtype(), like.device())?.into()),
            Self::Summed(sum) => sum.finish(),
            Self::Listed(terms) => recorded_sum(terms),
        }
    }
}

impl Pass {
    pub fn new(graph: Graph) -> Self {
        Self { graph, ..Self::default() }
    }

    /// A pass that goes only along `wanted` edges, and keeps the gradients of `retained`.
    pub fn partial(
        graph: Graph,
        wanted: impl Fn(&Edge) -> bool + Send + 'static,
        retained: impl IntoIterator<Item = OutputId>,
        reach: Reach,
    ) -> Self {
        let retained = retained.into_iter().map(|output| (output, None)).collect();
        Self { graph, wanted: Some(Box::new(wanted)), retained, reach, ..Self::default() }
    }

    pub fn graph(&self) -> Graph {
        self.graph
    }

    fn wants(&self, edge: &Edge) -> bool {
        !matches!(edge, Edge::NoGrad) && self.wanted.as_ref().is_none_or(|wanted| wanted(edge))
    }

    pub fn accumulate(&mut self, edge: &Edge, term: Term) -> Result<()> {
        match edge {
            Edge::Output { producer, index } if self.wants(edge) => {
                self.accumulate_for_output(&producer.node, *index, term)
            }
            Edge::Foreign(tensor) if self.wants(edge) && matches!(term, Term::Zero) => {
                self.foreign.entry(tensor.id()).or_insert_with(|| Total::Zero(tensor.clone()));
                Ok(())
            }
            Edge::Foreign(tensor) if self.wants(edge) => {
                let total = Total::with(self.foreign.remove(&tensor.id()), term, self.graph)?;
                self.foreign.insert(tensor.id(), total);
                Ok(())
            }
            _ => Ok(()),
        }
    }

    pub fn accumulate_for_output(&mut self, node: &Arc<Node>, index: usize, term: Term) -> Result<()> {
        let empty = || PendingNode { node: node.clone(), totals: (0..node.output_count).map(|_| None).collect() };
        let total = &mut self.pending.entry(node.serial).or_insert_with(empty).totals[index];
        if !matches!(term, Term::Zero) {
            *total = Some(Total::with(total.take(), term, self.graph)?);
        }
        Ok(())
    }

    /// Runs `node`, whose consumers must all have run.
    pub fn run(&mut self, node: &Node) -> Result<()> {
        self.run_with(node, |pass, edge, term| term.map_or(Ok(()), |term| pass.accumulate(edge, term)))
    }

    /// [`run`](Self::run), where `deliver` takes each term with the edge that it belongs to. A node that no gradient
    /// has reached gives none.
    pub fn run_with(
        &mut self,
        node: &Node,
        mut deliver: impl FnMut(&mut Self, &Edge, Option<Term>) -> Result<()>,
    ) -> Result<()> {
        let Some(gradients) = self.take_for_outputs(node)?.filter(|_| self.goes_through(node)) else { return Ok(()) };
        let rule = node.rule(self.graph)?;
        let terms = rule.run(&node.inputs, gradients, self.graph, &|edge| self.wants(edge));
        let outcome = terms
            .and_then(|terms| node.inputs.iter().zip(terms).try_for_each(|(edge, term)| deliver(self, edge, term)));
        node.date_gradients();
        // Last, so that a write by another thread in the meantime is caught too.
        rule.check_saved(node.name).and(outcome)
    }

    fn goes_through(&self, node: &Node) -> bool {
        let is_an_end = self.reach == Reach::ToInputs && self.retained.contains_key(&(node.serial, 0));
        !is_an_end && node.inputs.iter().any(|edge| self.wants(edge))
    }

    fn take_for_outputs(&mut self, node: &Node) -> Result<Option<Vec<Option<Gradient>>>> {
        let Some(PendingNode { totals, .. }) = self.pending.remove(&node.serial) else { return Ok(None) };
        let mut gradients = Vec::with_capacity(totals.len());
        for (index, total) in totals.into_iter().enumerate() {
            let mut gradient = total.map(Total::finish).transpose()?;
            if let Some(retained) = self.retained.get_mut(&(node.serial, index)) {
                *retained = gradient.map(Gradient::into_tensor);
                gradient = retained.clone().map(Gradient::shared);
            }
            gradients.push(gradient);
        }
        Ok(Some(gradients))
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
        self.foreign.remove(&tensor.id()).map(Total::finish).transpose()
    }

    /// The gradient of one of the outputs that [`partial`](Self::partial) was given.
    pub fn retained(&self, output: OutputId) -> Option<&Tensor> {
        self.retained.get(&output)?.as_ref()
    }

    /// What has reached each foreign tensor, and has not been taken.
    pub fn into_gradients(self) -> Result<HashMap<TensorId, Gradient>> {
        self.foreign.into_iter().map(|(id, total)| Ok((id, total.finish()?))).collect()
    }
}
