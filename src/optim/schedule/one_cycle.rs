//! The one-cycle policy.

use super::rate::{Rate, half_cosine, lerp};
use crate::config::{Invalid, choice, options, require};

choice! {
    /// How a one-cycle schedule goes from one rate to the next.
    AnnealStrategy, "strategy" {
        /// Along half a wave.
        Cos = "cos",
        /// In a straight line.
        Linear = "linear",
    }
}

options! {
    /// PyTorch's `OneCycleLR`, without its cycling of the momentum: up to `max_lr`, and then down to almost nothing.
    ///
    /// Give `total_steps`, or `epochs` and `steps_per_epoch`. Past the end, where PyTorch fails, it keeps its last
    /// rate.
    OneCycleLROptions {
        /// The highest rate of every group. With none, each group's base rate is its highest.
        max_lr: Option<f64> as f64 = None,
        /// The length of the cycle.
        total_steps: Option<usize> as usize = None,
        /// Times `steps_per_epoch`, another way to give the length.
        epochs: Option<usize> as usize = None,
        /// Times `epochs`, another way to give the length.
        steps_per_epoch: Option<usize> as usize = None,
        /// The share of the cycle in which the rate rises.
        pct_start: f64 = 0.3,
        /// The shape of each phase.
        anneal_strategy: AnnealStrategy = AnnealStrategy::Cos,
        /// The highest rate divided by the first.
        div_factor: f64 = 25.0,
        /// The first rate divided by the last.
        final_div_factor: f64 = 1e4,
        /// Whether to fall to the first rate as fast as it rose, and only then to the last.
        three_phase: bool = false,
    }
    check {
        require!(max_lr.is_none_or(|rate| rate.is_finite() && rate >= 0.0), max_lr, "finite and at least 0");
        require!(total_steps != Some(0), total_steps, "at least 1");
        require!(epochs != Some(0), epochs, "at least 1");
        require!(steps_per_epoch != Some(0), steps_per_epoch, "at least 1");
        if total_steps.is_none() && epochs.and(steps_per_epoch).is_none() {
            return Err(Invalid::new("give it, or epochs and steps_per_epoch").within("total_steps"));
        }
        require!((0.0..=1.0).contains(&pct_start), pct_start, "from 0 to 1");
        require!(div_factor > 0.0, div_factor, "more than 0");
        require!(final_div_factor > 0.0, final_div_factor, "more than 0");
    }
}

impl Rate for OneCycleLROptions {
    fn rate(&self, base: f64, step: usize) -> f64 {
        let by_epochs = self.epochs.unwrap_or(1).saturating_mul(self.steps_per_epoch.unwrap_or(1));
        let total = self.total_steps.unwrap_or(by_epochs);
        let step = if step > total { total - 1 } else { step } as f64;
        let highest = self.max_lr.unwrap_or(base);
        let first = highest / self.div_factor;

        // The step and the rate at each end of a phase.
        let peak = self.pct_start * total as f64 - 1.0;
        let mut corners = vec![[0.0, first], [peak, highest]];
        if self.three_phase {
            corners.push([2.0 * peak, first]);
        }
        corners.push([total as f64 - 1.0, first / self.final_div_factor]);

        let last = corners.len() - 1;
        let phase = (1..last).find(|&index| step <= corners[index][0]).unwrap_or(last);
        let [start, from] = corners[phase - 1];
        let [end, to] = corners[phase];
        let progress = if start == end { 1.0 } else { (step - start) / (end - start) };
        match self.anneal_strategy {
            AnnealStrategy::Cos => half_cosine(from, to, progress),
            AnnealStrategy::Linear => lerp(from, to, progress).max(0.0),
        }
    }
}
