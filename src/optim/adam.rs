//! Adam, with its weight decay coupled or not.

use candle_core::Result;

use super::method::{Common, Method, Pending, Rule, State, Update, bias_correction, kernels, require_non_negative};
use crate::config::{options, require};
use crate::formula::Real;

options! {
    /// PyTorch's `Adam`: `w −= lr·m / (√v + eps)`, for running means `m` of the gradient and `v` of its square.
    AdamOptions {
        /// The learning rate.
        lr: f64 = 1e-3,
        /// How much of `m`, and of `v`, each step keeps.
        betas: [f64; 2] as impl Into<[f64; 2]> = [0.9, 0.999],
        /// What keeps the divisor from zero.
        eps: f64 = 1e-8,
        /// The factor of the weight that is added to its gradient.
        weight_decay: f64 = 0.0,
        /// Whether to divide by the largest `v` so far.
        amsgrad: bool = false,
        /// Whether to go up the gradient.
        maximize: bool = false,
        /// Whether the decay is AdamW's.
        decoupled_weight_decay: bool = false,
    }
    check {
        require_non_negative!(lr, eps, weight_decay);
        require!(betas.iter().all(|beta| (0.0..1.0).contains(beta)), betas, "at least 0 and less than 1");
    }
}

options! {
    /// PyTorch's `AdamW`, which is [Adam](AdamOptions) with a weight decay that bypasses the running means.
    AdamWOptions {
        /// The learning rate.
        lr: f64 = 1e-3,
        /// How much of the gradient's mean, and of its square's, each step keeps.
        betas: [f64; 2] as impl Into<[f64; 2]> = [0.9, 0.999],
        /// What keeps the divisor from zero.
        eps: f64 = 1e-8,
        /// Each step takes `lr · weight_decay` of the weight.
        weight_decay: f64 = 0.01,
        /// Whether to divide by the largest mean square so far.
        amsgrad: bool = false,
        /// Whether to go up the gradient.
        maximize: bool = false,
    }
    check {
        AdamOptions { lr, betas, eps, weight_decay, amsgrad, maximize, decoupled_weight_decay: true }.check()?;
    }
}

impl AdamWOptions {
    fn as_adam(&self) -> AdamOptions {
        let Self { lr, betas, eps, weight_decay, amsgrad, maximize } = *self;
        AdamOptions { lr, betas, eps, weight_decay, amsgrad, maximize, decoupled_weight_decay: true }
    }
}

impl Method for AdamOptions {
    fn name(&self) -> &'static str {
        "Adam"
    }

    fn common(&self) -> Common {
        let Self { lr, weight_decay, maximize, .. } = *self;
        Common { lr, weight_decay, is_decoupled: self.decoupled_weight_decay, maximize }
    }

    fn state(&self, dims: &[usize]) -> Vec<State> {
        State::each(&["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][..2 + usize::from(self.amsgrad)], dims)
    }

    fn step<'a>(&self, update: Update<'a>) -> Result<Pending<'a>> {
        let [beta1, beta2] = self.betas;
        let unbias = |beta: f64| 1.0 / bias_correction(beta, update.count);
        let options =
            [1.0 - beta1, beta2, 1.0 - beta2, update.common.lr * unbias(beta1), unbias(beta2).sqrt(), self.eps];
        update.apply(if self.amsgrad { kernels!(Adam, 3) } else { kernels!(Adam, 2) }, &options)
    }
}

impl Method for AdamWOptions {
    fn name(&self) -> &'static str {
        "AdamW"
    }

    fn common(&self) -> Common {
        self.as_adam().common()
    }

    fn state(&self, dims: &[usize]) -> Vec<State> {
        self.as_adam().state(dims)
    }

    fn step<'a>(&self, update: Update<'a>) -> Result<Pending<'a>> {
        self.as_adam().step(update)
    }
}

struct Adam;

impl<const S: usize> Rule<S> for Adam {
    #[inline(always)]
    fn step<R: Real>(gradient: R, state: &mut [R; S], options: [R; 6]) -> R {
        let [mean_rate, beta2, square_rate, step_size, unbias, eps] = options;
        let mean = (gradient - state[0]).mul_add(mean_rate, state[0]);
        let square = (gradient * square_rate).mul_add(gradient, state[1] * beta2);
        state[0] = mean;
        state[1] = square;
        // The last state tensor is the largest mean square so far, or without AMSGrad the mean square itself.
        state[S - 1] = state[S - 1].max(square);
        // With eps = 0, a gradient that has always been zero would give 0 / 0.
        R::select(mean.equals(0.0), 0.0, mean * step_size / state[S - 1].sqrt().mul_add(unbias, eps))
    }
}
