//! The norm's backward pass from ops that can be differentiated again.

use candle_core::{Result, Tensor};

use super::backward::{Parameter, Saved};
use super::sets::Sets;
use crate::autograd::{Context, Term, Terms};
use crate::ops::arithmetic::{add, mul, scale, sub};
use crate::ops::broadcast::sum_to;
use crate::ops::dtype::to_dtype;
use crate::ops::math::rsqrt;
use crate::ops::views::reshape;

/// What [`Saved::terms`] gives. Statistics that depend on the input are measured again, so that they are tracked.
pub fn terms(saved: &Saved, context: &Context, grad: &Tensor) -> Result<Terms> {
    let Saved { sets, moments, centred, .. } = saved;
    let widened = |tensor: &Tensor| to_dtype(tensor, sets.wide);
    let weight = reshape(&widened(&saved.weight)?, sets.broadcastable(&saved.weight)?.shape())?;
    let wide_grad = widened(grad)?;
    let weighted_grad = mul(&wide_grad, &weight)?;
    let x = saved.x.as_ref().map(widened).transpose()?;

    let (normalised, by_input) = match &x {
        Some(x) if saved.fixed_scale.is_none() => {
            let centre =
                |values: &Tensor| if *centred { sub(values, &mean(*sets, values)?) } else { Ok(values.clone()) };
            // The forward pass found this factor, which keeps the squares from overflowing.
            let shrink = sets.broadcastable(&moments.shrink)?;
            let deviations = centre(&mul(x, &shrink)?)?;
            let variance = mean(*sets, &mul(&deviations, &deviations)?)?;
            let eps = scale(&mul(&shrink, &shrink)?, saved.eps, sets.wide)?;
            let inverse_std = rsqrt(&add(&variance, &eps)?)?;
            let normalised = mul(&deviations, &inverse_std)?;
            let along = mean(*sets, &mul(&weighted_grad, &normalised)?)?;
            let projected_out = add(&centre(&weighted_grad)?, &mul(&normalised, &scale(&along, -1.0, sets.wide)?)?)?;
            (Some(normalised), mul(&projected_out, &mul(&inverse_std, &shrink)?)?)
        }
        _ => {
            let inverse_std = sets.broadcastable(&moments.inverse_std)?;
            let normalise = |x| mul(&sub(x, &sets.broadcastable(&moments.centre)?)?, &inverse_std);
            (x.as_ref().map(normalise).transpose()?, mul(&weighted_grad, &inverse_std)?)
        }
    };

    let mut terms = vec![Some(Term::made_by_op(to_dtype(&by_input, grad.dtype())?))];
    let Some(normalised) = normalised else { return Ok(terms) };
    for (index, parameter) in (1..).zip(&saved.parameters) {
        let term = parameter.filter(|_| context.wants(index)).map(|(parameter, dtype)| {
            let summands = match parameter {
                Parameter::Weight => mul(&wide_grad, &normalised)?,
                Parameter::Bias => wide_grad.clone(),
            };
            reshape(&sum_to(&summands, weight.shape(), dtype)?, sets.channels).map(Term::made_by_op)
        });
        terms.push(term.transpose()?);
    }
    Ok(terms)
}

/// The mean of each set, in a shape that broadcasts to `values`.
fn mean(sets: Sets, values: &Tensor) -> Result<Tensor> {
    let groups = sets.channels / sets.channels_per_group;
    let by_group = reshape(values, (values.dim(0)?, groups, ()))?;
    let sums = sum_to(&by_group, &(sets.runs, groups, 1).into(), sets.wide)?;
    let of_channels = sums.broadcast_as((sets.runs, groups, sets.channels_per_group))?;
    sets.broadcastable(&scale(&of_channels, 1.0 / sets.size() as f64, sets.wide)?)
}
