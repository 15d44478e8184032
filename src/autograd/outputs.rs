//! The tensors that our ops return, and the way from one back to its node.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use candle_core::{Result, Tensor, TensorId};

use super::candle_pass::CandlePass;
use super::custom_op::attach;
use super::gradient::Gradient;
use super::node::{Edge, Producer};
use crate::tensor::{Fresh, lock};

/// A view is one of candle's ops too, and candle walks and drops a chain of those by recursion.
const MAX_VIEWS_IN_A_ROW: usize = 16;

/// Every output that is alive, and the views of it.
static OUTPUTS: LazyLock<Mutex<HashMap<TensorId, Entry>>> = LazyLock::new(Mutex::default);

struct Entry {
    edge: Edge,
    /// The output whose storage this is: itself, unless it is a view.
    base: TensorId,
    views_from_base: usize,
    /// In a base's entry, all views of it. They hold it, so they have gone when it goes.
    views: Vec<TensorId>,
}

/// Lives in an output's custom op, and so exactly as long as the output.
#[derive(Default)]
struct Registration(OnceLock<TensorId>);

impl Drop for Registration {
    fn drop(&mut self) {
        let mut outputs = lock(&OUTPUTS);
        let base = self.0.get().and_then(|id| outputs.remove(id));
        let views: Vec<_> = base.iter().flat_map(|base| &base.views).map(|id| outputs.remove(id)).collect();
        // Dropping an entry may drop other outputs.
        drop(outputs);
        drop((views, base));
    }
}

/// Where the gradient of `tensor` goes.
pub fn edge_of(tensor: &Tensor) -> Edge {
    if !tensor.track_op() || !tensor.dtype().is_float() {
        return Edge::NoGrad;
    }
    if !tensor.is_variable()
        && let Some(entry) = lock(&OUTPUTS).get(&tensor.id())
    {
        return entry.edge.clone();
    }
    Edge::Foreign(tensor.clone())
}

/// Makes `values` an output of `producer`. A candle op that reads it adds to the same sum of gradients as ours do.
pub fn output(producer: &Producer, index: usize, values: Fresh) -> Result<Tensor> {
    let registration = Arc::new(Registration::default());
    let held = registration.clone();
    let node = producer.node.clone();
    let order = values.order;
    let stored = attach(node.name, &[&producer.proxy], values, move |parents, grad| {
        let _held = &held;
        let call = CandlePass::existing_or_new(grad);
        let gradient = Gradient::shared(order.logical_view(grad.clone()));
        call.pass().accumulate_for_output(&node, index, gradient.into())?;
        Ok([call.dummy_gradient(parents[0])?, None, None])
    })?;
    let tensor = order.logical_view(stored);
    let base = *registration.0.get_or_init(|| tensor.id());
    let edge = Edge::Output { producer: producer.clone(), index };
    lock(&OUTPUTS).insert(base, Entry { edge, base, views_from_base: 0, views: Vec::new() });
    Ok(tensor)
}

/// Whether a view of `tensor` can be registered. It must be an output of ours or a view of one, since only those remove
/// their entries when they are dropped.
pub fn takes_views(tensor: &Tensor) -> bool {
    lock(&OUTPUTS).get(&tensor.id()).is_some_and(|entry| entry.views_from_base < MAX_VIEWS_IN_A_ROW)
}

/// Makes `view`, which a candle op made from `source`, the output of `producer` as far as our ops are concerned.
pub fn register_view(source: &Tensor, view: &Tensor, producer: Producer) {
    let mut outputs = lock(&OUTPUTS);
    let Some(&Entry { base, views_from_base, .. }) = outputs.get(&source.id()) else { return };
    outputs.entry(base).and_modify(|base| base.views.push(view.id()));
    let edge = Edge::Output { producer, index: 0 };
    outputs.insert(view.id(), Entry { edge, base, views_from_base: views_from_base + 1, views: Vec::new() });
}
