//! The same norm from candle's own ops, whose backward passes can be differentiated again.

use candle_core::{Result, Tensor};

use super::sets::Sets;
use super::statistics::Running;

/// With `running` statistics it doesn't measure its own.
pub fn normalise(
    sets: Sets,
    x: &Tensor,
    running: Option<Running>,
    [weight, bias]: [Option<&Tensor>; 2],
    centred: bool,
    eps: f64,
) -> Result<Tensor> {
    let spread = |values: &Tensor| sets.spread(&values.to_dtype(sets.wide)?);
    let mut y = x.to_dtype(sets.wide)?;
    if let Some(Running { mean, variance, .. }) = running {
        y = y.broadcast_sub(&spread(&mean.detach())?)?;
        let std = (spread(&variance.detach())? + eps)?.sqrt()?;
        y = y.broadcast_div(&std)?;
    } else {
        let groups = sets.channels / sets.channels_per_group;
        y = y.reshape((sets.runs, x.dim(0)? / sets.runs, groups, ()))?;
        let mean = |values: &Tensor| values.mean_keepdim(3)?.mean_keepdim(1);
        if centred {
            y = y.broadcast_sub(&mean(&y)?)?;
        }
        let std = (mean(&y.sqr()?)? + eps)?.sqrt()?;
        y = y.broadcast_div(&std)?.reshape(x.shape())?;
    }
    if let Some(weight) = weight {
        y = y.broadcast_mul(&spread(weight)?)?;
    }
    if let Some(bias) = bias {
        y = y.broadcast_add(&spread(bias)?)?;
    }
    y.to_dtype(x.dtype())
}
