//! Schedules that multiply the base rate by a plain function of the step.

use super::rate::{Rate, lerp};
use crate::config::{options, require};
use crate::optim::method::require_non_negative;

options! {
    /// The base rate throughout, for a schedule that is only a warm-up.
    ConstantRateOptions {}
}

impl Rate for ConstantRateOptions {
    fn rate(&self, base: f64, _: usize) -> f64 {
        base
    }
}

options! {
    /// PyTorch's `ConstantLR`: a share of the base rate at first, and then all of it.
    ConstantLROptions {
        /// That share.
        factor: f64 = 1.0 / 3.0,
        /// The first step at the base rate.
        total_iters: usize = 5,
    }
    check { require!((0.0..=1.0).contains(&factor), factor, "from 0 to 1"); }
}

impl Rate for ConstantLROptions {
    fn rate(&self, base: f64, step: usize) -> f64 {
        if step < self.total_iters { base * self.factor } else { base }
    }
}

options! {
    /// PyTorch's `StepLR`: the rate is multiplied by `gamma` at even intervals.
    StepLROptions(
        /// The steps in an interval.
        step_size: usize,
    ) {
        /// The factor.
        gamma: f64 = 0.1,
    }
    check {
        require!(step_size > 0, step_size, "at least 1");
        require_non_negative!(gamma);
    }
}

impl Rate for StepLROptions {
    fn rate(&self, base: f64, step: usize) -> f64 {
        base * libm::pow(self.gamma, (step / self.step_size) as f64)
    }
}

options! {
    /// PyTorch's `MultiStepLR`: the rate is multiplied by `gamma` at each milestone.
    MultiStepLROptions(
        /// Steps, in any order. One that is listed twice counts twice.
        milestones: Vec<usize> as impl Into<Vec<usize>>,
    ) {
        /// The factor.
        gamma: f64 = 0.1,
    }
    check { require_non_negative!(gamma); }
}

impl Rate for MultiStepLROptions {
    fn rate(&self, base: f64, step: usize) -> f64 {
        let passed = self.milestones.iter().filter(|&&milestone| milestone <= step).count();
        base * libm::pow(self.gamma, passed as f64)
    }
}

options! {
    /// PyTorch's `ExponentialLR`: the rate is multiplied by `gamma` at every step.
    ExponentialLROptions(
        /// The factor.
        gamma: f64,
    ) {}
    check { require_non_negative!(gamma); }
}

impl Rate for ExponentialLROptions {
    fn rate(&self, base: f64, step: usize) -> f64 {
        base * libm::pow(self.gamma, step as f64)
    }
}

options! {
    /// PyTorch's `LinearLR`: a straight line between two shares of the base rate, and then the second.
    LinearLROptions {
        /// The first share.
        start_factor: f64 = 1.0 / 3.0,
        /// The second.
        end_factor: f64 = 1.0,
        /// The step at which it is reached.
        total_iters: usize = 5,
    }
    check {
        require!(start_factor > 0.0 && start_factor <= 1.0, start_factor, "more than 0 and at most 1");
        require!((0.0..=1.0).contains(&end_factor), end_factor, "from 0 to 1");
    }
}

impl Rate for LinearLROptions {
    fn rate(&self, base: f64, step: usize) -> f64 {
        base * lerp(self.start_factor, self.end_factor, progress(step, self.total_iters))
    }
}

options! {
    /// PyTorch's `PolynomialLR`: `base · (1 − step / total_iters)^power`, and then 0.
    PolynomialLROptions {
        /// The step at which the rate reaches 0.
        total_iters: usize = 5,
        /// With 1 it falls in a straight line.
        power: f64 = 1.0,
    }
    check { require_non_negative!(power); }
}

impl Rate for PolynomialLROptions {
    fn rate(&self, base: f64, step: usize) -> f64 {
        base * libm::pow(1.0 - progress(step, self.total_iters), self.power)
    }
}

/// As in PyTorch, a schedule of no steps never leaves its start.
fn progress(step: usize, total: usize) -> f64 {
    step.min(total) as f64 / total.max(1) as f64
}
