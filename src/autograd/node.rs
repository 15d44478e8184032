//! The graph of this crate's own ops. It holds what each op keeps, and none of their outputs.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use candle_core::{Result, Tensor, bail};

use super::gradient::{Gradient, Terms};
use super::sharing::{drop_without_recursion, lock};

/// From the gradient of each output that has one to the terms of the inputs' gradients.
pub type Backward = dyn Fn(Vec<Option<Gradient>>) -> Result<Terms> + Send + Sync;

/// Nodes are numbered as they are made, so each comes after its ancestors.
pub type Serial = u64;

static NEXT_SERIAL: AtomicU64 = AtomicU64::new(0);

/// No node made so far has this number or a later one.
pub fn next_serial() -> Serial {
    NEXT_SERIAL.load(Ordering::Relaxed)
}

/// One call of an op.
pub struct Node {
    pub name: &'static str,
    pub serial: Serial,
    pub inputs: Vec<Edge>,
    pub output_count: usize,
    /// Whether a gradient from here has to pass through one of candle's ops.
    pub follows_stock_op: bool,
    /// The length of the longest chain of nodes before this one.
    depth: usize,
    /// An ancestor on that chain. Following these links reaches any depth in a logarithmic number of steps.
    skip: Option<Producer>,
    /// With all that it keeps. `None` once a pass has freed it.
    backward: Mutex<Option<Arc<Backward>>>,
}

/// A node, and the one-element tensor that stands for it in candle's graph.
#[derive(Clone)]
pub struct Producer {
    pub node: Arc<Node>,
    pub token: Tensor,
}

/// Where the gradient of an input goes.
#[derive(Clone)]
pub enum Edge {
    Nowhere,
    Output {
        producer: Producer,
        index: usize,
    },
    /// A variable, or the output of one of candle's ops.
    Foreign(Tensor),
}

impl Edge {
    pub fn producer(&self) -> Option<&Producer> {
        match self {
            Self::Output { producer, .. } => Some(producer),
            _ => None,
        }
    }

    pub fn follows_stock_op(&self) -> bool {
        match self {
            Self::Nowhere => false,
            Self::Output { producer, .. } => producer.node.follows_stock_op,
            Self::Foreign(tensor) => !tensor.is_variable(),
        }
    }
}

impl Node {
    pub fn new(name: &'static str, inputs: Vec<Edge>, output_count: usize, backward: Arc<Backward>) -> Self {
        let deepest = inputs.iter().filter_map(Edge::producer).max_by_key(|producer| producer.node.depth);
        Self {
            name,
            serial: NEXT_SERIAL.fetch_add(1, Ordering::Relaxed),
            output_count,
            follows_stock_op: inputs.iter().any(Edge::follows_stock_op),
            depth: deepest.map_or(0, |parent| parent.node.depth + 1),
            skip: deepest.map(skip_from).cloned(),
            backward: Mutex::new(Some(backward)),
            inputs,
        }
    }

    /// The token of a far ancestor, if this node should hang from one.
    ///
    /// candle sorts a graph by recursion, but never enters a tensor twice. Sent to a far ancestor first, it finds the
    /// rest of a chain mostly done, so its stack grows with the logarithm of the depth.
    pub fn far_ancestor(&self) -> Option<&Tensor> {
        const FAR: usize = 16;
        self.skip.as_ref().filter(|ancestor| self.depth - ancestor.node.depth >= FAR).map(|ancestor| &ancestor.token)
    }

    /// Runs the op's backward pass. With `frees`, what it kept goes once the terms have been used.
    pub fn terms(&self, gradients: Vec<Option<Gradient>>, frees: bool) -> Result<Terms> {
        let backward = if frees { lock(&self.backward).take() } else { lock(&self.backward).clone() };
        let Some(backward) = backward else {
            bail!(
                "{}: an earlier `autograd::backward` freed what this op kept; to go through a graph twice, \
                 use `loss.backward()` or `Accumulator::backward` for all passes but the last",
                self.name
            )
        };
        backward(gradients)
    }
}

/// Myers' rule: two skips of equal length merge into one, so the lengths count in skew binary.
fn skip_from(parent: &Producer) -> &Producer {
    if let Some(first) = &parent.node.skip
        && let Some(second) = &first.node.skip
        && parent.node.depth - first.node.depth == first.node.depth - second.node.depth
    {
        return second;
    }
    parent
}

impl Drop for Node {
    fn drop(&mut self) {
        drop_without_recursion((std::mem::take(&mut self.inputs), self.skip.take(), lock(&self.backward).take()));
    }
}

/// The nodes from `first` on that `ends` depend on, with `ends` themselves, in the order in which they were made.
pub fn ancestors_since(first: Serial, ends: impl IntoIterator<Item = Arc<Node>>) -> Vec<Arc<Node>> {
    let mut found = BTreeMap::new();
    let mut open = Vec::from_iter(ends);
    while let Some(node) = open.pop() {
        if node.serial >= first && found.insert(node.serial, node.clone()).is_none() {
            open.extend(node.inputs.iter().filter_map(Edge::producer).map(|producer| producer.node.clone()));
        }
    }
    found.into_values().collect()
}
