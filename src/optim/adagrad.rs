//! Adagrad, and Adadelta, which forgets.

use candle_core::Result;

use super::method::{Common, Method, Pending, Rule, State, Update, kernels, require_non_negative};
use crate::config::{options, require};
use crate::formula::Real;

options! {
    /// PyTorch's `Adagrad`: `w −= lr·g / (√s + eps)`, for the sum `s` of the gradient's squares so far.
    AdagradOptions {
        /// The learning rate.
        lr: f64 = 1e-2,
        /// The rate is divided by `1 + lr_decay · earlier steps`.
        lr_decay: f64 = 0.0,
        /// The factor of the weight that is added to its gradient.
        weight_decay: f64 = 0.0,
        /// Where `s` starts.
        initial_accumulator_value: f64 = 0.0,
        /// What keeps the divisor from zero.
        eps: f64 = 1e-10,
        /// Whether to go up the gradient.
        maximize: bool = false,
    }
    check { require_non_negative!(lr, lr_decay, weight_decay, initial_accumulator_value, eps); }
}

options! {
    /// PyTorch's `Adadelta`: `w −= lr·g·√(u + eps) / √(v + eps)`, for running means `v` of the gradient's square and `u`
    /// of the step's.
    AdadeltaOptions {
        /// The learning rate.
        lr: f64 = 1.0,
        /// How much of `u` and `v` each step keeps.
        rho: f64 = 0.9,
        /// What is added to both. It sets the size of the first steps.
        eps: f64 = 1e-6,
        /// The factor of the weight that is added to its gradient.
        weight_decay: f64 = 0.0,
        /// Whether to go up the gradient.
        maximize: bool = false,
    }
    check {
        require_non_negative!(lr, eps, weight_decay);
        require!((0.0..=1.0).contains(&rho), rho, "from 0 to 1");
    }
}

impl Method for AdagradOptions {
    fn name(&self) -> &'static str {
        "Adagrad"
    }

    fn common(&self) -> Common {
        let Self { lr, weight_decay, maximize, .. } = *self;
        Common { lr, weight_decay, is_decoupled: false, maximize }
    }

    fn state(&self, dims: &[usize]) -> Vec<State> {
        State::each(&["sum"], dims)
    }

    fn step<'a>(&self, update: Update<'a>) -> Result<Pending<'a>> {
        let rate = update.common.lr / (1.0 + (update.count - 1) as f64 * self.lr_decay);
        let initial = if update.count == 1 { self.initial_accumulator_value } else { 0.0 };
        update.apply(kernels!(Adagrad, 1), &[rate, initial, self.eps])
    }
}

impl Method for AdadeltaOptions {
    fn name(&self) -> &'static str {
        "Adadelta"
    }

    fn common(&self) -> Common {
        let Self { lr, weight_decay, maximize, .. } = *self;
        Common { lr, weight_decay, is_decoupled: false, maximize }
    }

    fn state(&self, dims: &[usize]) -> Vec<State> {
        State::each(&["square_avg", "acc_delta"], dims)
    }

    fn step<'a>(&self, update: Update<'a>) -> Result<Pending<'a>> {
        update.apply(kernels!(Adadelta, 2), &[update.common.lr, self.rho, 1.0 - self.rho, self.eps])
    }
}

struct Adagrad;

impl Rule<1> for Adagrad {
    #[inline(always)]
    fn step<R: Real>(gradient: R, [sum]: &mut [R; 1], [rate, initial, eps, ..]: [R; 6]) -> R {
        *sum = gradient.mul_add(gradient, *sum + initial);
        R::select(gradient.equals(0.0), 0.0, gradient * rate / (sum.sqrt() + eps))
    }
}

struct Adadelta;

impl Rule<2> for Adadelta {
    #[inline(always)]
    fn step<R: Real>(gradient: R, [square, step_square]: &mut [R; 2], [lr, rho, rate, eps, ..]: [R; 6]) -> R {
        *square = (gradient * rate).mul_add(gradient, *square * rho);
        let step = R::select(gradient.equals(0.0), 0.0, gradient * ((*step_square + eps) / (*square + eps)).sqrt());
        *step_square = (step * rate).mul_add(step, *step_square * rho);
        step * lr
    }
}
