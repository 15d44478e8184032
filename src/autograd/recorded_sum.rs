//! The sum of a gradient's terms as an op, for a pass that is to be differentiated.

use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::gradient::{Gradient, Sum, Term};
use super::op::Op;
use super::scope::with_recording;
use super::view::View;
use crate::backend::cast_in;
use crate::tensor::Order;

/// There must be a term. The result is never exclusive, since a recorded op may save it.
pub fn recorded_sum(mut terms: Vec<Term>) -> Result<Gradient> {
    if let [Term::Whole(_)] = terms[..] {
        return Ok(Gradient::shared(terms.remove(0).evaluate()?.into_tensor()));
    }
    let mut sum = None;
    let mut inputs = Vec::new();
    let mut views = Vec::new();
    for term in terms {
        let untracked = match term {
            Term::Whole(gradient) => {
                inputs.push(gradient.clone());
                views.push(None);
                Gradient::shared(gradient.detach()).into()
            }
            Term::OfView { grad, view } => {
                inputs.push(grad.clone());
                views.push(Some(view.clone()));
                Term::OfView { grad: Gradient::shared(grad.detach()), view }
            }
            constant @ Term::Product { .. } => constant,
        };
        sum = Some(Sum::with(sum, untracked)?);
    }
    let total = sum.expect("there is a term").finish()?.into_tensor();
    let op = with_recording(true, || Op::new("sum of gradients", &Vec::from_iter(&inputs)))?;
    if !op.needs_any_grad() {
        return Ok(Gradient::shared(total));
    }
    let values = cast_in(Order::inherited(&[&total]), &total, total.dtype())?;
    let total = op.record_with_context(values, move |context, grad| {
        let term = |view: &Option<Arc<View>>| match view {
            Some(view) => copy_of_view(&grad, view.clone()).map(Term::made_by_op),
            None => Ok(Gradient::shared(grad.clone()).into()),
        };
        views.iter().enumerate().map(|(index, view)| context.wants(index).then(|| term(view)).transpose()).collect()
    })?;
    Ok(Gradient::shared(total))
}

fn copy_of_view(whole: &Tensor, view: Arc<View>) -> Result<Tensor> {
    let values = view.copy_from(whole)?;
    Op::new("view", &[whole])?.record(values, move |grad| Ok(vec![Some(Term::OfView { grad, view: view.clone() })]))
}
