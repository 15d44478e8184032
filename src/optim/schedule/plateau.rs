//! A rate that falls when a metric stops improving.

use super::rate::Rate;
use crate::config::{choice, options, require};
use crate::optim::method::require_non_negative;

/// The reductions are replayed for each rate, so a file must not be able to ask for many more.
const MAX_REDUCTIONS: usize = 1 << 20;

choice! {
    /// Which way a metric improves.
    PlateauMode, "mode" {
        /// Downwards.
        Min = "min",
        /// Upwards.
        Max = "max",
    }
}

choice! {
    /// How an improvement is measured.
    ThresholdMode, "threshold mode" {
        /// As a share of the best metric.
        Rel = "rel",
        /// As a difference.
        Abs = "abs",
    }
}

options! {
    /// PyTorch's `ReduceLROnPlateau`: the rate falls when the metrics that [`observe`](super::Schedule::observe) gets
    /// stop improving.
    ReduceLROnPlateauOptions {
        /// Which way they improve.
        mode: PlateauMode = PlateauMode::Min,
        /// What the rate is multiplied by.
        factor: f64 = 0.1,
        /// How many in a row may fail to improve.
        patience: usize = 10,
        /// The least that counts as an improvement.
        threshold: f64 = 1e-4,
        /// How that is measured.
        threshold_mode: ThresholdMode = ThresholdMode::Rel,
        /// How many don't count as failures after the rate has fallen.
        cooldown: usize = 0,
        /// The lowest rate.
        min_lr: f64 = 0.0,
        /// A fall that is no larger than this is left out.
        eps: f64 = 1e-8,
    }
    check {
        require!(factor < 1.0, factor, "less than 1");
        require_non_negative!(min_lr);
    }
}

options! {
    /// What a schedule has made of the metrics so far.
    PlateauState {
        /// The best one.
        best: Option<f64> = None,
        /// The failures in a row.
        num_bad_epochs: usize = 0,
        /// What is left of the cooldown.
        cooldown_counter: usize = 0,
        /// How often the rate has fallen.
        reductions: usize = 0,
    }
    check { require!(reductions <= MAX_REDUCTIONS, reductions, "at most {MAX_REDUCTIONS}"); }
}

/// Its rate depends on the state alone.
impl Rate for ReduceLROnPlateauOptions {
    fn rate(&self, base: f64, _: usize) -> f64 {
        base
    }
}

impl ReduceLROnPlateauOptions {
    /// `rate` after the reductions so far.
    pub(super) fn reduced(&self, mut rate: f64, state: &PlateauState) -> f64 {
        for _ in 0..state.reductions {
            let lower = (rate * self.factor).max(self.min_lr);
            let is_worth_taking = rate - lower > self.eps;
            if !is_worth_taking {
                break;
            }
            rate = lower;
        }
        rate
    }

    pub(super) fn observe(&self, metric: f64, state: &mut PlateauState) {
        if self.improves(metric, state.best) {
            state.best = Some(metric);
            state.num_bad_epochs = 0;
        } else {
            state.num_bad_epochs = state.num_bad_epochs.saturating_add(1);
        }
        if state.cooldown_counter > 0 {
            state.cooldown_counter -= 1;
            state.num_bad_epochs = 0;
        }
        if state.num_bad_epochs > self.patience {
            state.reductions = MAX_REDUCTIONS.min(state.reductions + 1);
            state.cooldown_counter = self.cooldown;
            state.num_bad_epochs = 0;
        }
    }

    fn improves(&self, metric: f64, best: Option<f64>) -> bool {
        let sign = if self.mode == PlateauMode::Min { -1.0 } else { 1.0 };
        let best = best.unwrap_or(-sign * f64::INFINITY);
        let bar = match self.threshold_mode {
            ThresholdMode::Rel => best * (1.0 + sign * self.threshold),
            ThresholdMode::Abs => best + sign * self.threshold,
        };
        sign * metric > sign * bar
    }
}
