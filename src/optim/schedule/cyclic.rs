//! A rate that rises and falls in straight lines, again and again.

use super::rate::{Rate, lerp};
use crate::config::{choice, options, require};
use crate::optim::method::require_non_negative;

choice! {
    /// How the height of a cyclic schedule changes.
    CyclicMode, "mode" {
        /// It stays.
        Triangular = "triangular",
        /// It halves with each cycle.
        Triangular2 = "triangular2",
        /// It is multiplied by `gamma` at each step.
        ExpRange = "exp_range",
    }
}

options! {
    /// PyTorch's `CyclicLR`, without its cycling of the momentum. Every group gets the same rates.
    CyclicLROptions(
        /// The rate at which each cycle begins and ends.
        base_lr: f64,
        /// The rate at the top of the first.
        max_lr: f64,
    ) {
        /// The steps in which the rate rises.
        step_size_up: usize = 2000,
        /// Those in which it falls. With none, as many.
        step_size_down: Option<usize> as usize = None,
        /// How the height changes.
        mode: CyclicMode = CyclicMode::Triangular,
        /// The factor of [`CyclicMode::ExpRange`].
        gamma: f64 = 1.0,
    }
    check {
        require_non_negative!(base_lr, max_lr, gamma);
        require!(step_size_up > 0, step_size_up, "at least 1");
    }
}

impl Rate for CyclicLROptions {
    fn rate(&self, _: f64, step: usize) -> f64 {
        let (up, down) = (self.step_size_up, self.step_size_down.unwrap_or(self.step_size_up));
        let period = up.saturating_add(down);
        let since_start = step % period;
        let height = if since_start <= up {
            since_start as f64 / up as f64
        } else {
            (period - since_start) as f64 / down as f64
        };
        let scale = match self.mode {
            CyclicMode::Triangular => 1.0,
            CyclicMode::Triangular2 => libm::pow(0.5, (step / period) as f64),
            CyclicMode::ExpRange => libm::pow(self.gamma, step as f64),
        };
        lerp(self.base_lr, self.max_lr, height * scale)
    }
}
