//! The tensors that our ops return, and the way from one, or from a view of one, back to its node.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use candle_core::{Result, Tensor, TensorId};
use rustc_hash::FxHashMap;

use super::candle_pass::CandlePass;
use super::custom_op::attach;
use super::gradient::Gradient;
use super::node::{Edge, Node, Producer};
use super::proxy::producer;
use super::view::View;
use crate::tensor::{Fresh, Order, Time, lock, storage_address};

/// A view is one of candle's ops too, and candle walks and drops a chain of those by recursion.
const MAX_VIEWS_IN_A_ROW: usize = 16;
/// candle doesn't say when a view is dropped, so only this many of an output's have their depths kept.
const MAX_KNOWN_DEPTHS: usize = 1024;

/// Every output that is alive, by the address of its storage. Any other tracked tensor there is a view of it.
static OUTPUTS: LazyLock<Mutex<FxHashMap<usize, Entry>>> = LazyLock::new(Mutex::default);

struct Entry {
    id: TensorId,
    edge: Edge,
    /// Untracked. It keeps the address from being used again until the entry has gone.
    stored: Tensor,
    order: Order,
    /// The length of the chain behind each view of a view that our ops have made.
    view_depths: BTreeMap<Time, usize>,
}

/// Lives in an output's custom op, and so exactly as long as the output and its views.
#[derive(Default)]
struct Registration(OnceLock<usize>);

impl Drop for Registration {
    fn drop(&mut self) {
        // Dropping an entry may drop other outputs, so the lock goes first.
        let entry = self.0.get().and_then(|address| lock(&OUTPUTS).remove(address));
        drop(entry);
    }
}

/// Makes `values` an output of `producer`, and gives the same values untracked too. A candle op that reads the output
/// adds to the same sum of gradients as ours do.
pub fn output(producer: &Producer, index: usize, values: Fresh) -> Result<(Tensor, Tensor)> {
    let registration = Arc::new(Registration::default());
    let held = registration.clone();
    let node = producer.node.clone();
    let order = values.order;
    let tracked = attach(node.name, &[&producer.proxy], values, move |parents, grad| {
        let _held = &held;
        let call = CandlePass::existing_or_new(grad);
        let gradient = Gradient::shared(order.logical_view(grad.clone()));
        call.pass().accumulate_for_output(&node, index, gradient.into())?;
        Ok([call.dummy_gradient(parents[0])?, None, None])
    })?;
    let stored = tracked.detach();
    let tensor = order.logical_view(tracked);
    let address = *registration.0.get_or_init(|| storage_address(&stored));
    let edge = Edge::Output { producer: producer.clone(), index };
    lock(&OUTPUTS)
        .insert(address, Entry { id: tensor.id(), edge, stored: stored.clone(), order, view_depths: BTreeMap::new() });
    Ok((tensor, order.logical_view(stored)))
}

/// The edge of the tensor that fills `tensor`'s storage, as far as that is known, and the view that `tensor` is of it.
pub fn base_of(tensor: &Tensor) -> (Edge, Option<View>) {
    if !tensor.track_op() || !tensor.dtype().is_float() {
        return (Edge::NoGrad, None);
    }
    let of_ours = visit_entry(tensor, |entry| {
        if entry.id == tensor.id() {
            return Some((entry.edge.clone(), None));
        }
        let view = View::new(tensor.layout().clone(), entry.stored.shape().clone(), entry.order)?;
        Some((entry.edge.clone(), Some(view)))
    });
    of_ours.flatten().unwrap_or_else(|| (Edge::Foreign(tensor.clone()), None))
}

/// Where the gradient of `tensor` goes. A view gets its node only now, so one that no op has read costs nothing.
pub fn edge_of(tensor: &Tensor) -> Result<Edge> {
    match base_of(tensor) {
        (base, Some(view)) => {
            Ok(Edge::Output { producer: producer(Node::of_view(base, tensor.id(), view))?, index: 0 })
        }
        (edge, None) => Ok(edge),
    }
}

/// Whether the tracked `tensor` is an output of ours, or a view of one.
pub fn is_output(tensor: &Tensor) -> bool {
    visit_entry(tensor, |_| ()).is_some()
}

/// Whether `view`, which a candle op has just made of the tracked `source`, can stand for a copy: our ops will
/// recognise it, and its chain is not too long.
pub fn admit_view(source: &Tensor, view: &Tensor) -> bool {
    let admit = |Entry { id, view_depths, .. }: &mut Entry| {
        if source.id() == *id {
            return true;
        }
        let depth = 1 + view_depths.get(&Time::of(source)).unwrap_or(&1);
        view_depths.insert(Time::of(view), depth);
        if view_depths.len() > MAX_KNOWN_DEPTHS {
            view_depths.pop_first();
        }
        depth <= MAX_VIEWS_IN_A_ROW
    };
    visit_entry(source, admit).unwrap_or(false)
}

fn visit_entry<T>(tensor: &Tensor, visit: impl FnOnce(&mut Entry) -> T) -> Option<T> {
    if tensor.is_variable() {
        return None;
    }
    let address = storage_address(tensor);
    lock(&OUTPUTS).get_mut(&address).map(visit)
}
