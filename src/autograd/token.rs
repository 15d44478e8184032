//! Stands for a node in candle's graph, so that candle's order runs it after all its consumers.
//!
//! A token has one element. It hangs from the tokens of the node's producers and from its foreign inputs, so the real
//! gradients between two of our ops never meet candle.

use std::collections::HashSet;
use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::custom_op::{MAX_PARENTS, ParentGradients, attach};
use super::guest::Guest;
use super::node::{Edge, Node, Producer};
use crate::tensor::Fresh;

#[derive(Clone)]
struct Parent {
    tensor: Tensor,
    is_token: bool,
}

impl Parent {
    fn token(tensor: &Tensor) -> Self {
        Self { tensor: tensor.clone(), is_token: true }
    }

    fn of(edge: &Edge) -> Option<Self> {
        match edge {
            Edge::Nowhere => None,
            Edge::Output { producer, .. } => Some(Self::token(&producer.token)),
            Edge::Foreign(tensor) => Some(Self { tensor: tensor.clone(), is_token: false }),
        }
    }

    /// candle runs only what leads to a variable. A stock op may not: `floor`, for one, ends the search.
    fn leads_to_variable(&self) -> bool {
        self.is_token || self.tensor.is_variable()
    }
}

/// Gives `node`, which must have a tracked input, its token.
pub fn producer(node: Node) -> Result<Producer> {
    let node = Arc::new(node);
    let far_ancestors = node.far_ancestors().map(Parent::token);
    let parents = far_ancestors.chain(node.inputs.iter().filter_map(Parent::of)).collect();
    // The token holds the node, and the node its parents, so dropping a token drops no other before the node does.
    let held = node.clone();
    let token = token_tree(node.name, parents, move |grad| {
        let guest = Guest::that_woke(grad)?;
        guest.pass().run(&held)?;
        Ok(guest)
    })?;
    Ok(Producer { node, token })
}

/// A tensor whose `backward` carries on the pass of `guest`, which has the gradients of `edges`.
pub fn root(edges: &[Edge], guest: Arc<Guest>) -> Result<Tensor> {
    token_tree("backward", edges.iter().filter_map(Parent::of).collect(), move |grad| {
        guest.enter(grad);
        Ok(guest.clone())
    })
}

/// A token with any number of parents. Where one custom op can't take them all, they hang from a balanced tree.
fn token_tree(
    name: &'static str,
    mut parents: Vec<Parent>,
    run: impl Fn(&Tensor) -> Result<Arc<Guest>> + Send + Sync + 'static,
) -> Result<Tensor> {
    let mut seen = HashSet::new();
    parents.retain(|parent| seen.insert(parent.tensor.id()));
    while parents.len() + usize::from(needs_variable(&parents)) > MAX_PARENTS {
        let tokens = parents.chunks(2).map(|pair| single_token(name, pair.to_vec(), Guest::that_woke));
        parents = tokens.map(|token| Ok(Parent::token(&token?))).collect::<Result<_>>()?;
    }
    single_token(name, parents, run)
}

/// A token that candle passed over would leave its gradient, and so the pass, in the caller's `GradStore`.
fn needs_variable(parents: &[Parent]) -> bool {
    !parents.iter().any(Parent::leads_to_variable)
}

/// One custom op. Going back it calls `run` with candle's gradient, and then serves its parents.
fn single_token(
    name: &'static str,
    mut parents: Vec<Parent>,
    run: impl Fn(&Tensor) -> Result<Arc<Guest>> + Send + Sync + 'static,
) -> Result<Tensor> {
    let device = parents[0].tensor.device().clone();
    if needs_variable(&parents) {
        parents.push(Parent { tensor: Fresh::placeholder(&device)?.into_variable(), is_token: false });
    }
    let is_token: [bool; MAX_PARENTS] =
        std::array::from_fn(|index| parents.get(index).is_some_and(|parent| parent.is_token));
    let tensors: Vec<&Tensor> = parents.iter().map(|parent| &parent.tensor).collect();
    attach(name, &tensors, Fresh::placeholder(&device)?, move |parents, grad| {
        let guest = run(grad)?;
        let mut gradients = ParentGradients::default();
        for (index, parent) in parents.iter().enumerate() {
            gradients[index] = if is_token[index] { guest.wake(parent)? } else { guest.hand_back(parent)? };
        }
        Ok(gradients)
    })
}
