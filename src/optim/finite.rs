//! Keeps NaN and infinity from the weights.

use candle_core::{Result, Tensor, bail};

use crate::backend::{first_not_finite, first_not_finite_on_device};
use crate::ops::{Check, is_deferred};

/// Fails if any gradient is not finite, now or when `defer_checks` ends. `name_of` names a gradient by its index.
pub fn check_gradients(op: &'static str, gradients: &[&Tensor], name_of: impl Fn(usize) -> String) -> Result<()> {
    if let Some(device) = gradients.iter().map(|gradient| gradient.device()).find(|device| is_deferred(device)) {
        let number = first_not_finite_on_device(gradients, device)?;
        let describe =
            |count, [number, _]: [f64; 2]| format!("step: gradient {number} of {count} holds NaN or infinity");
        return Check { op: "step", limit: gradients.len(), describe }.defer(&number, [&number, &number]);
    }
    match first_not_finite(gradients)? {
        Some(index) => bail!("{op}: the gradient of {} holds NaN or infinity, so no step was taken", name_of(index)),
        None => Ok(()),
    }
}
