//! NAdam and RAdam. They keep Adam's two means, and weigh them in other ways.

use candle_core::Result;

use super::adam::AdamOptions;
use super::method::{Common, Method, Pending, Rule, State, Update, bias_correction, kernels, require_non_negative};
use crate::config::options;
use crate::formula::{Real, mul_or_zero};

const STATE: [&str; 2] = ["exp_avg", "exp_avg_sq"];

options! {
    /// PyTorch's `NAdam`: [Adam](AdamOptions) with Nesterov's momentum, which starts at half of `betas[0]`.
    NAdamOptions {
        /// The learning rate.
        lr: f64 = 2e-3,
        /// How much of the gradient's mean, and of its square's, each step keeps.
        betas: [f64; 2] as impl Into<[f64; 2]> = [0.9, 0.999],
        /// What keeps the divisor from zero.
        eps: f64 = 1e-8,
        /// The factor of the weight that is added to its gradient.
        weight_decay: f64 = 0.0,
        /// How fast the momentum rises.
        momentum_decay: f64 = 4e-3,
        /// Whether the decay is AdamW's.
        decoupled_weight_decay: bool = false,
        /// Whether to go up the gradient.
        maximize: bool = false,
    }
    check {
        AdamOptions::default().lr(lr).betas(betas).eps(eps).weight_decay(weight_decay).check()?;
        require_non_negative!(momentum_decay);
    }
}

options! {
    /// PyTorch's `RAdam`: [Adam](AdamOptions) with a warm-up of its own, whose first steps use the momentum alone.
    RAdamOptions {
        /// The learning rate.
        lr: f64 = 1e-3,
        /// How much of the gradient's mean, and of its square's, each step keeps.
        betas: [f64; 2] as impl Into<[f64; 2]> = [0.9, 0.999],
        /// What keeps the divisor from zero.
        eps: f64 = 1e-8,
        /// The factor of the weight that is added to its gradient.
        weight_decay: f64 = 0.0,
        /// Whether the decay is AdamW's.
        decoupled_weight_decay: bool = false,
        /// Whether to go up the gradient.
        maximize: bool = false,
    }
    check { AdamOptions::default().lr(lr).betas(betas).eps(eps).weight_decay(weight_decay).check()?; }
}

impl NAdamOptions {
    fn momentum(&self, step: u64) -> f64 {
        self.betas[0] * (1.0 - 0.5 * libm::pow(0.96, step as f64 * self.momentum_decay))
    }

    /// The product of the momenta up to `step`, which PyTorch keeps as state. Within dozens it is too small to count.
    fn momentum_product(&self, step: u64) -> f64 {
        const MOST_FACTORS: u64 = 1 << 20;
        let mut product = 1.0;
        for earlier in 1..=step.min(MOST_FACTORS) {
            product *= self.momentum(earlier);
            if product < f64::EPSILON / 4.0 {
                break;
            }
        }
        product
    }
}

impl Method for NAdamOptions {
    fn name(&self) -> &'static str {
        "NAdam"
    }

    fn common(&self) -> Common {
        let Self { lr, weight_decay, maximize, .. } = *self;
        Common { lr, weight_decay, is_decoupled: self.decoupled_weight_decay, maximize }
    }

    fn state(&self, dims: &[usize]) -> Vec<State> {
        State::each(&STATE, dims)
    }

    fn step<'a>(&self, update: Update<'a>) -> Result<Pending<'a>> {
        let (lr, count) = (update.common.lr, update.count);
        let [now, next] = [count, count.saturating_add(1)].map(|step| self.momentum(step));
        let product = self.momentum_product(count);
        let weights = Weights {
            of_gradient: lr * (1.0 - now) / (1.0 - product),
            of_mean: lr * next / (1.0 - product * next),
            of_root: bias_correction(self.betas[1], count).sqrt().recip(),
            eps: self.eps,
        };
        weights.apply(update, self.betas)
    }
}

impl Method for RAdamOptions {
    fn name(&self) -> &'static str {
        "RAdam"
    }

    fn common(&self) -> Common {
        let Self { lr, weight_decay, maximize, .. } = *self;
        Common { lr, weight_decay, is_decoupled: self.decoupled_weight_decay, maximize }
    }

    fn state(&self, dims: &[usize]) -> Vec<State> {
        State::each(&STATE, dims)
    }

    fn step<'a>(&self, update: Update<'a>) -> Result<Pending<'a>> {
        let [beta1, beta2] = self.betas;
        let rate = update.common.lr / bias_correction(beta1, update.count);
        let correction = bias_correction(beta2, update.count);
        // How many terms the mean square stands for, in the end and now.
        let most = 2.0 / (1.0 - beta2) - 1.0;
        let terms = most - 2.0 * update.count as f64 * (1.0 - correction) / correction;
        let weights = if terms > 5.0 {
            let rectifier = (terms - 4.0) * (terms - 2.0) * most / ((most - 4.0) * (most - 2.0) * terms);
            Weights { of_gradient: 0.0, of_mean: rate * (rectifier * correction).sqrt(), of_root: 1.0, eps: self.eps }
        } else {
            Weights { of_gradient: 0.0, of_mean: rate, of_root: 0.0, eps: 1.0 }
        };
        weights.apply(update, self.betas)
    }
}

/// The step is `(of_gradient·g + of_mean·m) / (of_root·√v + eps)`.
struct Weights {
    of_gradient: f64,
    of_mean: f64,
    of_root: f64,
    eps: f64,
}

impl Weights {
    fn apply(self, update: Update<'_>, [beta1, beta2]: [f64; 2]) -> Result<Pending<'_>> {
        let options = [1.0 - beta1, 1.0 - beta2, self.of_gradient, self.of_mean, self.of_root, self.eps];
        update.apply(kernels!(Weights, 2), &options)
    }
}

impl Rule<2> for Weights {
    #[inline(always)]
    fn step<R: Real>(gradient: R, [mean, square]: &mut [R; 2], options: [R; 6]) -> R {
        let [mean_rate, square_rate, of_gradient, of_mean, of_root, eps] = options;
        *mean = (gradient - *mean).mul_add(mean_rate, *mean);
        *square = (gradient * square_rate).mul_add(gradient, *square * (R::from(1.0) - square_rate));
        let step = gradient.mul_add(of_gradient, *mean * of_mean);
        R::select(step.equals(0.0), 0.0, step / (mul_or_zero(square.sqrt(), of_root) + eps))
    }
}
