//! A backward pass in which this crate's ops hand a variable its gradient directly.
//!
//! candle would allocate zeros, and then a third buffer for their sum with the gradient. For a large weight, that
//! takes as long as computing the gradient did.

use std::cell::RefCell;
use std::collections::HashSet;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, TensorId};

use super::second_order::keeps_backward_graph;

struct Pass {
    /// The pass's own graph. A custom op may run another backward pass inside this one, which must be left alone.
    nodes: HashSet<TensorId>,
    gradients: GradStore,
}

thread_local!(static PASS: RefCell<Option<Pass>> = const { RefCell::new(None) });

/// Puts the enclosing pass back, after a panic too.
struct Restore(Option<Pass>);

impl Drop for Restore {
    fn drop(&mut self) {
        PASS.set(self.0.take());
    }
}

/// The same gradients as `loss.backward()`.
pub fn backward(loss: &Tensor) -> Result<GradStore> {
    if keeps_backward_graph() {
        return loss.backward();
    }
    let nodes = loss.sorted_nodes().iter().map(|node| node.id()).collect();
    let _restore = Restore(PASS.replace(Some(Pass { nodes, gradients: GradStore::default() })));
    let mut gradients = loss.backward()?;
    PASS.take().map_or(Ok(()), |pass| gradients.extend(pass.gradients))?;
    Ok(gradients)
}

/// Takes the gradient that flows from `node` to `input`, or gives it back for candle to deal with.
pub fn deliver(node: &Tensor, input: &Tensor, gradient: Tensor) -> Result<Option<Tensor>> {
    PASS.with_borrow_mut(|pass| match pass {
        Some(Pass { nodes, gradients }) if input.is_variable() && nodes.contains(&node.id()) => {
            let sum = gradients.remove(input).map_or(Ok(gradient.clone()), |earlier| earlier + gradient)?;
            gradients.insert(input, sum);
            Ok(None)
        }
        _ => Ok(Some(gradient)),
    })
}
