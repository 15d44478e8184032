//! Higher derivatives of a fused op, from the same function written in our other ops.

use candle_core::{Result, Tensor};

use super::broadcast::broadcast_to;
use super::dtype::to_dtype;
use crate::autograd::{Context, Gradient, Op, Term, Terms, terms_of_composition};
use crate::tensor::compute_dtype;

type Composition = dyn Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync;

/// An op that saves all its inputs. A recorded pass differentiates `composition` of them, in place of the op's own
/// backward closure. That gets half types as f32, and its outputs must have the shapes of the op's.
pub fn fused_op(
    name: &'static str,
    inputs: &[&Tensor],
    composition: impl Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync + 'static,
) -> Result<Op> {
    with_composition(Op::new(name, inputs)?, inputs, Box::new(composition))
}

/// The part of [`fused_op`] that is not compiled again for each op.
fn with_composition(mut op: Op, inputs: &[&Tensor], composition: Box<Composition>) -> Result<Op> {
    if op.needs_any_grad() {
        let inputs = Vec::from_iter(inputs.iter().map(|input| op.save(input)));
        op.when_recorded(move |context, gradients| terms(&composition, &inputs, context, gradients));
    }
    Ok(op)
}

fn terms(
    composition: &Composition,
    inputs: &[Tensor],
    context: &Context,
    gradients: Vec<Option<Gradient>>,
) -> Result<Terms> {
    let widened = |(index, input): (usize, &Tensor)| match compute_dtype(input.dtype()) {
        // A copy has a gradient of its own, even where two inputs are one tensor.
        wide if context.wants(index) => broadcast_to(input, input.shape(), wide),
        wide if input.dtype().is_float() => to_dtype(input, wide),
        _ => Ok(input.clone()),
    };
    let operands: Vec<Tensor> = inputs.iter().enumerate().map(widened).collect::<Result<_>>()?;
    let outputs = composition(&operands)?;

    let seed = |(grad, output): (Option<Gradient>, &Tensor)| {
        grad.map(|grad| to_dtype(&grad, output.dtype()).map(Gradient::shared)).transpose()
    };
    let seeds = gradients.into_iter().zip(&outputs).map(seed).collect::<Result<_>>()?;
    let wanted = Vec::from_iter(operands.iter().enumerate().map(|(index, copy)| context.wants(index).then_some(copy)));
    let rounded = |(gradient, input): (Option<Tensor>, &Tensor)| {
        gradient.map(|gradient| to_dtype(&gradient, input.dtype()).map(Term::made_by_op)).transpose()
    };
    let gradients = terms_of_composition(&outputs, seeds, &wanted)?.expect("a composition has only our ops");
    gradients.into_iter().zip(inputs).map(rounded).collect()
}
