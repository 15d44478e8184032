//! Stochastic gradient descent.

use candle_core::Result;

use super::method::{Common, Method, Pending, Rule, State, Update, kernels, require_non_negative};
use crate::config::{options, require};
use crate::formula::Real;

options! {
    /// PyTorch's `SGD`: `v = momentum·v + (1 − dampening)·g`, and then `w −= lr·v`.
    SGDOptions {
        /// The learning rate.
        lr: f64 = 1e-3,
        /// How much of the velocity is kept.
        momentum: f64 = 0.0,
        /// The share of each gradient but the first that the velocity doesn't get.
        dampening: f64 = 0.0,
        /// The factor of the weight that is added to its gradient.
        weight_decay: f64 = 0.0,
        /// Whether the step is `g + momentum·v`.
        nesterov: bool = false,
        /// Whether to go up the gradient.
        maximize: bool = false,
    }
    check {
        require_non_negative!(lr, momentum, weight_decay);
        require!(dampening.is_finite(), dampening, "finite");
        require!(!nesterov || momentum > 0.0, momentum, "more than 0 with nesterov");
        require!(!nesterov || dampening == 0.0, dampening, "0 with nesterov");
    }
}

impl Method for SGDOptions {
    fn name(&self) -> &'static str {
        "SGD"
    }

    fn common(&self) -> Common {
        Common { lr: self.lr, weight_decay: self.weight_decay, is_decoupled: false, maximize: self.maximize }
    }

    fn state(&self, dims: &[usize]) -> Vec<State> {
        State::each(if self.momentum == 0.0 { &[] } else { &["momentum_buffer"] }, dims)
    }

    fn step<'a>(&self, update: Update<'a>) -> Result<Pending<'a>> {
        if self.momentum == 0.0 {
            return descend(update, update.common.lr);
        }
        let gradient_factor = if update.count == 1 { 1.0 } else { 1.0 - self.dampening };
        update.apply(kernels!(Momentum, 1), &[update.common.lr, self.momentum, gradient_factor, self.nesterov.into()])
    }
}

/// Takes `rate` times the gradient from a weight that has no state.
pub fn descend(update: Update<'_>, rate: f64) -> Result<Pending<'_>> {
    update.apply(kernels!(Plain, 0), &[rate])
}

struct Plain;

impl Rule<0> for Plain {
    #[inline(always)]
    fn step<R: Real>(gradient: R, _: &mut [R; 0], [lr, ..]: [R; 6]) -> R {
        gradient * lr
    }
}

struct Momentum;

impl Rule<1> for Momentum {
    #[inline(always)]
    fn step<R: Real>(gradient: R, [velocity]: &mut [R; 1], [lr, momentum, gradient_factor, nesterov, ..]: [R; 6]) -> R {
        *velocity = velocity.mul_add(momentum, gradient * gradient_factor);
        R::select(nesterov.greater(0.0), velocity.mul_add(momentum, gradient), *velocity) * lr
    }
}
