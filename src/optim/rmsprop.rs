//! RMSprop.

use candle_core::Result;

use super::method::{Common, Method, Pending, Rule, State, Update, kernels, require_non_negative};
use crate::config::options;
use crate::formula::Real;

options! {
    /// PyTorch's `RMSprop`: `w −= lr·g / (√v + eps)`, for a running mean `v` of the gradient's square.
    RMSpropOptions {
        /// The learning rate.
        lr: f64 = 1e-2,
        /// How much of `v` each step keeps.
        alpha: f64 = 0.99,
        /// What keeps the divisor from zero.
        eps: f64 = 1e-8,
        /// The factor of the weight that is added to its gradient.
        weight_decay: f64 = 0.0,
        /// How much of the last step is taken again.
        momentum: f64 = 0.0,
        /// Whether to take the square of the gradient's mean from `v`, which leaves its variance.
        centered: bool = false,
        /// Whether to go up the gradient.
        maximize: bool = false,
    }
    check { require_non_negative!(lr, alpha, eps, weight_decay, momentum); }
}

impl Method for RMSpropOptions {
    fn name(&self) -> &'static str {
        "RMSprop"
    }

    fn common(&self) -> Common {
        Common { lr: self.lr, weight_decay: self.weight_decay, is_decoupled: false, maximize: self.maximize }
    }

    fn state(&self, dims: &[usize]) -> Vec<State> {
        let names: &[_] = match (self.centered, self.momentum > 0.0) {
            (false, false) => &["square_avg"],
            (false, true) => &["square_avg", "momentum_buffer"],
            (true, false) => &["square_avg", "grad_avg"],
            (true, true) => &["square_avg", "grad_avg", "momentum_buffer"],
        };
        State::each(names, dims)
    }

    fn step<'a>(&self, update: Update<'a>) -> Result<Pending<'a>> {
        let kernels = match (self.centered, self.momentum > 0.0) {
            (false, false) => kernels!(RMSprop<false, false>, 1),
            (false, true) => kernels!(RMSprop<false, true>, 2),
            (true, false) => kernels!(RMSprop<true, false>, 2),
            (true, true) => kernels!(RMSprop<true, true>, 3),
        };
        update.apply(kernels, &[update.common.lr, self.alpha, 1.0 - self.alpha, self.eps, self.momentum])
    }
}

struct RMSprop<const CENTERED: bool, const MOMENTUM: bool>;

impl<const CENTERED: bool, const MOMENTUM: bool, const S: usize> Rule<S> for RMSprop<CENTERED, MOMENTUM> {
    #[inline(always)]
    fn step<R: Real>(gradient: R, state: &mut [R; S], [lr, alpha, rate, eps, momentum, _]: [R; 6]) -> R {
        state[0] = (gradient * rate).mul_add(gradient, state[0] * alpha);
        let mut spread = state[0];
        if CENTERED {
            state[1] = (gradient - state[1]).mul_add(rate, state[1]);
            // Rounding can take the variance of a steady gradient below zero.
            spread = state[1].mul_add(-state[1], spread).max(0.0);
        }
        let mut step = R::select(gradient.equals(0.0), 0.0, gradient / (spread.sqrt() + eps));
        if MOMENTUM {
            step = state[S - 1].mul_add(momentum, step);
            state[S - 1] = step;
        }
        step * lr
    }
}
