//! What every schedule's options can do.

use std::f64::consts::PI;

pub trait Rate {
    /// PyTorch's rate after `step` calls of the scheduler's `step`, for a group whose base rate is `base`.
    fn rate(&self, base: f64, step: usize) -> f64;
}

/// From `start` to `end` as `progress` goes from 0 to 1.
pub fn lerp(start: f64, end: f64, progress: f64) -> f64 {
    start + (end - start) * progress
}

/// As [`lerp`], along half a cosine wave. Beyond 1 it turns back.
pub fn half_cosine(start: f64, end: f64, progress: f64) -> f64 {
    end + (start - end) * (1.0 + libm::cos(PI * progress)) / 2.0
}
