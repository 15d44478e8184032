//! What every schedule's options can do.

use std::f64::consts::PI;

pub trait Rate {
    /// PyTorch's rate after `step` calls of the scheduler's `step`, for a group whose own is `base`.
    fn rate(&self, base: f64, step: usize) -> f64;
}

/// From `start` to `end` as `progress` goes from 0 to 1.
pub fn straight(start: f64, end: f64, progress: f64) -> f64 {
    start + (end - start) * progress
}

/// The same along half a wave. Beyond 1 it goes back again.
pub fn half_cosine(start: f64, end: f64, progress: f64) -> f64 {
    end + (start - end) * (1.0 + libm::cos(PI * progress)) / 2.0
}
