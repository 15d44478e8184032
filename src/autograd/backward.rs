//! Backward passes that this crate begins.

use std::collections::HashMap;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, TensorId, bail};

use super::candle_pass::CandlePass;
use super::gradient::Gradient;
use super::node::{Edge, Graph};
use super::outputs::edge_of;
use super::pass::Pass;
use super::proxy::root;
use super::scope::{candle_creates_graph, check_not_made_under_no_grad};
use super::stale::check_variables;
use crate::backend::cast;
use crate::tensor::{Time, contiguous};

/// The gradient of `loss` for each variable that it depends on, and for nothing else. Any optimiser's `step` takes it.
///
/// Each of this crate's ops frees what it kept as soon as it has run, so a second pass through it is an error.
/// As in candle, a loss with several elements counts as their sum.
///
/// ```
/// # use candle_core::{DType, Device, Module, Tensor};
/// # use candle_layers::optim::{AdamW, Optimizer};
/// # use candle_layers::{Generator, Layer, LinearOptions, autograd, loss::cross_entropy};
/// # let model = LinearOptions::new(4, 2).build(DType::F32, &Device::Cpu, &mut Generator::new(0))?;
/// # let (x, classes) = (Tensor::ones((1, 4), DType::F32, &Device::Cpu)?, Tensor::new(&[1u32], &Device::Cpu)?);
/// let mut optimiser = AdamW::new_lr(model.trainable_variables(), 1e-3)?;
/// let loss = cross_entropy(&model.forward(&x)?, &classes)?;
/// optimiser.step(&autograd::backward(&loss)?)?;
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn backward(loss: &Tensor) -> Result<GradStore> {
    // Where `loss.backward()` gives tracked gradients, so does this.
    let gradients = gradients_of(loss, if candle_creates_graph() { Graph::Create } else { Graph::Free })?;
    check_reached_a_variable(&gradients)?;
    Ok(gradients)
}

pub fn check_reached_a_variable(gradients: &GradStore) -> Result<()> {
    if gradients.get_ids().next().is_none() {
        bail!(
            "backward: the loss depends on no variable; is the model frozen, did it run under `no_grad`, \
             or is the loss a gradient that was not made by `autograd::grad`?"
        )
    }
    Ok(())
}

/// Like [`backward`], but the graph stays whole, and a loss that depends on no variable has no gradients.
pub fn backward_retaining_graph(loss: &Tensor) -> Result<GradStore> {
    gradients_of(loss, Graph::Retain)
}

fn gradients_of(loss: &Tensor, graph: Graph) -> Result<GradStore> {
    check_not_made_under_no_grad("backward", loss)?;
    let mut store = GradStore::default();
    for (id, gradient) in propagate(vec![(loss, Gradient::of_loss(loss)?)], graph)? {
        store.insert_id(id, in_own_storage(gradient)?);
    }
    Ok(store)
}

/// Contiguous, and shared with no other variable's, so that a write to one changes no other.
fn in_own_storage(gradient: Gradient) -> Result<Tensor> {
    // `cast` would cut a tracked gradient's graph.
    if gradient.track_op() || (gradient.is_exclusive() && gradient.is_contiguous()) {
        return contiguous(&gradient);
    }
    Ok(cast(&gradient, gradient.dtype())?.into_tensor())
}

/// From some tensors' gradients to those of the variables that they depend on.
pub fn propagate(seeds: Vec<(&Tensor, Gradient)>, graph: Graph) -> Result<HashMap<TensorId, Gradient>> {
    let mut pass = Pass::new(graph);
    let edges: Vec<Edge> = seeds.iter().map(|(tensor, _)| edge_of(tensor)).collect::<Result<_>>()?;
    for (edge, (_, gradient)) in edges.iter().zip(seeds) {
        pass.accumulate(edge, gradient.into())?;
    }
    if edges.iter().any(Edge::depends_on_candle_op) {
        pass = run_inside_candle(pass, &edges, Time::default())?;
    } else {
        pass.run_all()?;
    }
    pass.into_gradients()
}

/// Only candle can run its own ops, so it drives the pass, and runs ours through their proxies.
/// What is older than `oldest` doesn't bear on the gradients that the caller wants.
pub fn run_inside_candle(pass: Pass, edges: &[Edge], oldest: Time) -> Result<Pass> {
    let call = CandlePass::keeping_variables(pass);
    let root = root(edges, call.clone())?;
    let mut by_candle_ops = root.backward()?;
    let mut pass = std::mem::take(&mut *call.pass());
    let graph = root.sorted_nodes();
    let is_read_by_candle = |tensor: &&Tensor| tensor.is_variable() && by_candle_ops.get(tensor).is_some();
    let variables = Vec::from_iter(graph.iter().copied().filter(is_read_by_candle));
    check_variables(graph.iter().copied().filter(|tensor| Time::of(tensor) >= oldest), &variables)?;
    for variable in variables {
        let gradient = by_candle_ops.remove(variable).expect("it has a gradient");
        // candle's sum is a new tensor. It may be tracked, and would hold on to the graph.
        let is_recorded = pass.graph() == Graph::Create;
        let gradient = if is_recorded { Gradient::shared(gradient) } else { Gradient::exclusive(gradient.detach()) };
        pass.accumulate(&Edge::Foreign(variable.clone()), gradient.into())?;
    }
    Ok(pass)
}
