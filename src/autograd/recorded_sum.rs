//! The sum of a gradient's terms as an op, for a pass that is to be differentiated.

use std::sync::Arc;

use candle_core::Result;

use super::gradient::{Gradient, Sum, Term};
use super::op::{Op, copy};
use super::scope::with_recording;
use super::view::View;
use crate::backend::cast_in;
use crate::tensor::Order;

const NAME: &str = "sum of gradients";

/// There must be a term. The result is never exclusive, since a recorded op may save it.
pub fn recorded_sum(mut terms: Vec<Term>) -> Result<Gradient> {
    if let [Term::Whole(_)] = terms[..] {
        return Ok(Gradient::shared(terms.remove(0).evaluate()?.into_tensor()));
    }
    let mut sum = None;
    let mut inputs = Vec::new();
    let mut views = Vec::new();
    for term in terms {
        let (grad, view) = match term {
            Term::OfView { grad, view } => (grad, Some(view)),
            whole => (whole.evaluate()?, None),
        };
        let untracked = Gradient::shared(grad.detach());
        let term = match view.clone() {
            Some(view) => Term::OfView { grad: untracked, view },
            None => untracked.into(),
        };
        sum = Some(Sum::with(sum, term)?);
        inputs.push(grad.into_tensor());
        views.push(view);
    }
    let total = sum.expect("there is a term").finish()?.into_tensor();
    let op = with_recording(true, || Op::new(NAME, &Vec::from_iter(&inputs)))?;
    if !op.needs_any_grad() {
        return Ok(Gradient::shared(total));
    }
    let values = cast_in(Order::inherited(&[&total]), &total, total.dtype())?;
    let total = op.record_with_context(values, move |context, grad| {
        // Or each view would make a dense copy of its own.
        let has_views_by_rows = views.iter().flatten().any(|view| view.base_order() == Order::RowMajor);
        let grad = if has_views_by_rows && !grad.is_contiguous() { copy(NAME, &grad)? } else { grad.into_tensor() };
        let term = |view: &Option<Arc<View>>| match view {
            Some(view) => {
                Op::new("view", &[&grad])?.record_view(view.copy_from(&grad)?, view.clone()).map(Term::made_by_op)
            }
            None => Ok(Gradient::shared(grad.clone()).into()),
        };
        views.iter().enumerate().map(|(index, view)| context.wants(index).then(|| term(view)).transpose()).collect()
    })?;
    Ok(Gradient::shared(total))
}
