//! Backward passes that this crate begins.

use std::collections::HashMap;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, TensorId, bail};

use super::candle_pass::CandlePass;
use super::gradient::Gradient;
use super::node::Edge;
use super::outputs::edge_of;
use super::pass::Pass;
use super::proxy::root;
use super::scope::creates_graph;
use crate::backend::cast;

/// The gradient of `loss` for each variable that it depends on, and for nothing else. Any optimiser's `step` takes it.
///
/// Each of this crate's ops frees what it kept as soon as it has run, so a second pass through it is an error.
/// With second derivatives on, nothing is freed.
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
    // A second derivative goes through the first one's graph again.
    let gradients = gradients_of(loss, !creates_graph())?;
    check_reached_a_variable(&gradients)?;
    Ok(gradients)
}

pub fn check_reached_a_variable(gradients: &GradStore) -> Result<()> {
    if gradients.get_ids().next().is_none() {
        bail!(
            "backward: the loss depends on no variable; is the model frozen, did it run under `no_grad`, \
             or is the loss a gradient that was made without CANDLE_GRAD_DO_NOT_DETACH=1?"
        )
    }
    Ok(())
}

/// Like [`backward`], but the graph stays whole, and a loss that depends on no variable has no gradients.
pub fn backward_retaining_graph(loss: &Tensor) -> Result<GradStore> {
    gradients_of(loss, false)
}

fn gradients_of(loss: &Tensor, frees_saved: bool) -> Result<GradStore> {
    let mut store = GradStore::default();
    for (id, gradient) in propagate(vec![(loss, Gradient::of_loss(loss)?)], frees_saved)? {
        store.insert_id(id, in_own_storage(gradient)?);
    }
    Ok(store)
}

/// Contiguous, and shared with no other variable's, so that an in-place op on one changes no other.
fn in_own_storage(gradient: Gradient) -> Result<Tensor> {
    // `cast` would cut a tracked gradient's graph, and no in-place op overwrites one.
    if gradient.track_op() || (gradient.is_exclusive() && gradient.is_contiguous()) {
        return gradient.contiguous();
    }
    Ok(cast(&gradient, gradient.dtype())?.into_tensor())
}

/// From some tensors' gradients to those of the variables that they depend on.
pub fn propagate(seeds: Vec<(&Tensor, Gradient)>, frees_saved: bool) -> Result<HashMap<TensorId, Gradient>> {
    let mut pass = Pass::new(frees_saved);
    let edges: Vec<Edge> = seeds.iter().map(|(tensor, _)| edge_of(tensor)).collect();
    for (edge, (_, gradient)) in edges.iter().zip(seeds) {
        pass.accumulate(edge, gradient.into())?;
    }
    if edges.iter().any(Edge::depends_on_candle_op) {
        pass = run_inside_candle(pass, &edges)?;
    } else {
        pass.run_all()?;
    }
    pass.into_gradients()
}

/// Only candle can run its own ops, so it drives the pass, and runs ours through their proxies.
pub fn run_inside_candle(pass: Pass, edges: &[Edge]) -> Result<Pass> {
    let call = CandlePass::keeping_variables(pass);
    let root = root(edges, call.clone())?;
    let mut by_candle_ops = root.backward()?;
    let mut pass = std::mem::take(&mut *call.pass());
    for variable in root.sorted_nodes().into_iter().filter(|tensor| tensor.is_variable()) {
        if let Some(gradient) = by_candle_ops.remove(variable) {
            // candle's sum is a new tensor. It may be tracked, and would hold on to the graph.
            let gradient =
                if creates_graph() { Gradient::shared(gradient) } else { Gradient::exclusive(gradient.detach()) };
            pass.accumulate(&Edge::Foreign(variable.clone()), gradient.into())?;
        }
    }
    Ok(pass)
}
