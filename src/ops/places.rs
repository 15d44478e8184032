//! An indexed read, an indexed sum and an indexed write. Each one's backward pass is another of them.
//!
//! The ids have been checked already.

use candle_core::{Result, Shape, Tensor};

use crate::autograd::{Gradient, Op, Term};
use crate::backend::{Places, filled};

/// The elements of `table` at the places.
pub fn read(places: &Places, table: &Tensor) -> Result<Tensor> {
    let mut op = Op::new(places.name, &[table])?;
    let places = saved(&mut op, places);
    let shape = table.shape().clone();
    op.record(places.read(table)?, move |grad| Ok(vec![Some(Term::made_by_op(sum(&places, None, &shape, &grad)?))]))
}

/// `base`, or zeros of `shape`, with each of `values` added at its place.
pub fn sum(places: &Places, base: Option<&Tensor>, shape: &Shape, values: &Tensor) -> Result<Tensor> {
    let mut op = Op::new(places.name, &[values])?.and(base.as_slice())?;
    let places = saved(&mut op, places);
    op.record_with_context(places.sum(base, shape, values, values.dtype())?, move |context, grad| {
        let by_values = context.wants(0).then(|| read(&places, &grad).map(Term::made_by_op)).transpose()?;
        Ok(vec![by_values, context.wants(1).then(|| grad.into())])
    })
}

/// `base`, with each of `values` at its place.
pub fn replace(places: &Places, base: &Tensor, values: &Tensor) -> Result<Tensor> {
    let mut op = Op::new(places.name, &[base, values])?;
    let places = saved(&mut op, places);
    op.record(places.replace(Some(base), base.shape(), values)?, move |grad| {
        Ok(take(&places, &grad)?.into_iter().map(|gradient| Some(Term::made_by_op(gradient))).collect())
    })
}

/// `table` with zeros at the places, and what was there.
fn take(places: &Places, table: &Tensor) -> Result<Vec<Tensor>> {
    let mut op = Op::new(places.name, &[table])?;
    let places = saved(&mut op, places);
    let (shape, dtype) = (table.shape().clone(), table.dtype());
    op.record_many(places.take(table)?.into(), move |_, mut gradients| {
        let mut gradient = |index: usize, shape: &Shape| {
            let given = gradients[index].take().map(Gradient::into_tensor);
            given.map_or_else(|| filled(0.0, shape, dtype, places.ids.device()), Ok)
        };
        let (of_rest, of_values) = (gradient(0, &shape)?, gradient(1, places.ids.shape())?);
        Ok(vec![Some(Term::made_by_op(replace(&places, &of_rest, &of_values)?))])
    })
}

fn saved(op: &mut Op, places: &Places) -> Places {
    Places { ids: op.save(&places.ids), ..*places }
}
