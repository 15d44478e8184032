//! Cosine annealing.

use super::rate::{Rate, half_cosine};
use crate::config::{options, require};
use crate::optim::method::require_non_negative;

options! {
    /// PyTorch's `CosineAnnealingLR`: half a wave from the base rate down to `eta_min`. As there, it then rises again.
    CosineAnnealingLROptions(
        /// The step of the lowest rate.
        T_max: usize,
    ) {
        /// The lowest rate.
        eta_min: f64 = 0.0,
    }
    check {
        require!(T_max > 0, T_max, "at least 1");
        require_non_negative!(eta_min);
    }
}

impl Rate for CosineAnnealingLROptions {
    fn rate(&self, base: f64, step: usize) -> f64 {
        half_cosine(base, self.eta_min, step as f64 / self.T_max as f64)
    }
}

options! {
    /// PyTorch's `CosineAnnealingWarmRestarts`: half a wave from the base rate towards `eta_min`, again and again.
    CosineAnnealingWarmRestartsOptions(
        /// The steps until the first restart.
        T_0: usize,
    ) {
        /// How many times longer each period is than the last.
        T_mult: usize = 1,
        /// The rate that each period heads for.
        eta_min: f64 = 0.0,
    }
    check {
        require!(T_0 > 0, T_0, "at least 1");
        require!(T_mult > 0, T_mult, "at least 1");
        require_non_negative!(eta_min);
    }
}

impl Rate for CosineAnnealingWarmRestartsOptions {
    fn rate(&self, base: f64, step: usize) -> f64 {
        let mut period = self.T_0 as u128;
        let mut since_restart = if self.T_mult == 1 { step % self.T_0 } else { step } as u128;
        while since_restart >= period {
            since_restart -= period;
            period *= self.T_mult as u128;
        }
        half_cosine(base, self.eta_min, since_restart as f64 / period as f64)
    }
}
