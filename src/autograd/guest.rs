//! A pass that rides inside one call of candle's `Tensor::backward`.
//!
//! That call has no identity, and says nothing when it ends or fails. Two facts stand in for both:
//!
//! - It lends every custom op the same local variable, the gradient. No two calls that are under way, nested or on
//!   other threads, have it at the same address.
//! - It owns the gradients that ops return until it has used them. Each one that we return for a token holds the
//!   pass, so the pass goes when the last token has run, or when candle gives up.

use std::cell::RefCell;
use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use candle_core::{Result, Tensor, TensorId, bail};

use super::custom_op::attach;
use super::gradient::Gradient;
use super::pass::Pass;
use crate::tensor::{Fresh, lock};

thread_local! {
    /// By the address of candle's gradient.
    static UNDER_WAY: RefCell<Vec<(usize, Weak<Guest>)>> = const { RefCell::new(Vec::new()) };
}

#[derive(Default)]
pub struct Guest {
    pass: Mutex<Pass>,
    /// The tokens that candle has a gradient for.
    woken: Mutex<HashSet<TensorId>>,
    /// Whether the variables' gradients stay in the pass, for whoever began it.
    keeps_variables: bool,
}

impl Guest {
    /// For a pass that this crate begins. The first op to run must call [`enter`](Self::enter).
    pub fn keeping_variables(pass: Pass) -> Arc<Self> {
        Arc::new(Self { pass: Mutex::new(pass), keeps_variables: true, ..Self::default() })
    }

    /// The guest of the call that lent `grad`, which must be candle's own reference. A new one if it has none.
    pub fn of(grad: &Tensor) -> Arc<Self> {
        Self::under_way(grad).unwrap_or_else(|| {
            let guest = Arc::new(Self::default());
            guest.enter(grad);
            guest
        })
    }

    /// The same for a token's gradient, which only a guest can have given to candle.
    pub fn that_woke(grad: &Tensor) -> Result<Arc<Self>> {
        match Self::under_way(grad) {
            Some(guest) => Ok(guest),
            None => bail!("backward: the pass was lost inside candle; this version of it is not supported"),
        }
    }

    fn under_way(grad: &Tensor) -> Option<Arc<Self>> {
        let address = std::ptr::from_ref(grad).addr();
        UNDER_WAY.with_borrow(|guests| {
            guests.iter().filter(|(known, _)| *known == address).find_map(|(_, guest)| guest.upgrade())
        })
    }

    /// Makes this the guest of the call that lent `grad`.
    pub fn enter(self: &Arc<Self>, grad: &Tensor) {
        UNDER_WAY.with_borrow_mut(|guests| {
            guests.retain(|(_, guest)| guest.strong_count() > 0);
            guests.push((std::ptr::from_ref(grad).addr(), Arc::downgrade(self)));
        });
    }

    pub fn pass(&self) -> MutexGuard<'_, Pass> {
        lock(&self.pass)
    }

    /// What candle gets for a token: it wants one gradient before it runs the token, and its value means nothing.
    pub fn wake(self: &Arc<Self>, token: &Tensor) -> Result<Option<Tensor>> {
        if !lock(&self.woken).insert(token.id()) {
            return Ok(None);
        }
        // candle adds it to zeros. Because it is tracked, that sum keeps it, and so the closure, alive.
        let guest = self.clone();
        let holder = attach("token", &[token], Fresh::placeholder(token.device())?, move |_, _| {
            let _held = &guest;
            Ok(Default::default())
        });
        holder.map(Some)
    }

    /// What candle gets for a variable or for the output of one of its own ops.
    pub fn hand_back(&self, tensor: &Tensor) -> Result<Option<Tensor>> {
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
