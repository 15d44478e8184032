//! Our backward pass, where candle's `Tensor::backward` drives it.
//!
//! candle runs our nodes through their proxies, and gives them no context: nothing says which call of `backward` is
//! running, or that it has ended. So:
//!
//! - **A call is known by an address.** It lends every custom op the same local variable, the gradient. No two calls
//!   that are running, nested or on other threads, have that at the same address.
//! - **candle owns the pass.** Each dummy gradient that we give it for a proxy holds an `Arc` of the pass. So the pass
//!   is dropped when the last proxy has run, or when candle returns an error.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use candle_core::{Result, Tensor, TensorId, bail};
use rustc_hash::FxHashSet;

use super::custom_op::attach;
use super::gradient::Gradient;
use super::node::Graph;
use super::pass::Pass;
use super::scope::candle_creates_graph;
use crate::tensor::{Fresh, lock};

thread_local! {
    /// The calls of `Tensor::backward` on this thread, by the address of their gradient.
    static RUNNING: RefCell<Vec<(usize, Weak<CandlePass>)>> = const { RefCell::new(Vec::new()) };
}

/// Our state during one call of `Tensor::backward`.
#[derive(Default)]
pub struct CandlePass {
    pass: Mutex<Pass>,
    /// The proxies that candle already has a dummy gradient for.
    scheduled: Mutex<FxHashSet<TensorId>>,
    /// Whether the variables' gradients stay in `pass`. Otherwise candle gets them, for its `GradStore`.
    keeps_variables: bool,
}

impl CandlePass {
    /// For a pass that this crate begins. The first op to run must call [`register`](Self::register).
    pub fn keeping_variables(pass: Pass) -> Arc<Self> {
        Arc::new(Self { pass: Mutex::new(pass), keeps_variables: true, ..Self::default() })
    }

    /// The pass of the call that lent `grad`, which must be candle's own reference. A new one if the call has none yet.
    pub fn existing_or_new(grad: &Tensor) -> Arc<Self> {
        Self::find(grad).unwrap_or_else(|| {
            let graph = if candle_creates_graph() { Graph::Create } else { Graph::Retain };
            let new = Arc::new(Self { pass: Mutex::new(Pass::new(graph)), ..Self::default() });
            new.register(grad);
            new
        })
    }

    /// The same where there must be one: candle runs a proxy only after a pass has given it a dummy gradient.
    pub fn existing(grad: &Tensor) -> Result<Arc<Self>> {
        match Self::find(grad) {
            Some(found) => Ok(found),
            None => bail!("backward: the pass was lost inside candle; this version of it is not supported"),
        }
    }

    fn find(grad: &Tensor) -> Option<Arc<Self>> {
        let address = std::ptr::from_ref(grad).addr();
        RUNNING.with_borrow(|calls| {
            calls.iter().filter(|(known, _)| *known == address).find_map(|(_, pass)| pass.upgrade())
        })
    }

    /// Makes this the pass of the call that lent `grad`.
    pub fn register(self: &Arc<Self>, grad: &Tensor) {
        RUNNING.with_borrow_mut(|calls| {
            calls.retain(|(_, pass)| pass.strong_count() > 0);
            calls.push((std::ptr::from_ref(grad).addr(), Arc::downgrade(self)));
        });
    }

    pub fn pass(&self) -> MutexGuard<'_, Pass> {
        lock(&self.pass)
    }

    /// What candle gets for a proxy. It needs one gradient before it runs the proxy, and the value means nothing.
    pub fn dummy_gradient(self: &Arc<Self>, proxy: &Tensor) -> Result<Option<Tensor>> {
        if !lock(&self.scheduled).insert(proxy.id()) {
            return Ok(None);
        }
        // candle adds it to zeros. Because it is tracked, that sum keeps it, and so the closure, alive.
        let pass = self.clone();
        let holder = attach("proxy", &[proxy], Fresh::placeholder(proxy.device())?, move |_, _| {
            let _held = &pass;
            Ok(Default::default())
        });
        holder.map(Some)
    }

    /// What candle gets for a variable or for the output of one of its own ops: the sum that has reached it so far.
    pub fn foreign_gradient(&self, tensor: &Tensor) -> Result<Option<Tensor>> {
        if tensor.is_variable() && self.keeps_variables {
            return Ok(None);
        }
        match self.pass().take(tensor)? {
            // Without a gradient for one of its ops, candle panics.
            None if !tensor.is_variable() => tensor.zeros_like().map(Some),
            gradient => Ok(gradient.map(Gradient::into_tensor)),
        }
    }
}
