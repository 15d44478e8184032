//! Rotary position embeddings.

use candle_core::{D, Result, Tensor, bail};

use super::views::permute;
use crate::autograd::{Gradient, Op, requires_grad};
use crate::backend::rotate;
use crate::tensor::{Nesting, check_float, check_same_device};

const NAME: &str = "rotary_embedding";
/// candle's `unfold`, which splits off interleaved pairs, counts them in f32.
pub const MAX_ROTARY_SIZE: usize = 1 << 24;

/// Angles that fit a tensor, and which way to turn by them.
#[derive(Clone)]
pub struct Rotation {
    /// In the tensor's shape, but with one element for each pair.
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    direction: f64,
}

impl Rotation {
    /// The rotation of `x`, whose first position takes the tables' row `offset`.
    pub fn new(x: &Tensor, cos: &Tensor, sin: &Tensor, offset: usize, interleaved: bool) -> Result<Self> {
        for (role, table) in [("cosine", cos), ("sine", sin)] {
            check_float(NAME, table.dtype())?;
            check_same_device(NAME, ("input", x), (role, table))?;
            if requires_grad(table) {
                bail!("{NAME}: the {role} is tracked, but the tables get no gradient; detach it")
            }
        }
        let (&[.., length, size], &[.., positions, pairs]) = (x.dims(), cos.dims()) else {
            bail!("{NAME}: the input {:?} and the tables {:?} must each have a length and a size", x.dims(), cos.dims())
        };
        if cos.shape() != sin.shape() {
            bail!("{NAME}: the cosine has shape {:?}, but the sine has {:?}", cos.dims(), sin.dims())
        }
        if pairs > size.min(MAX_ROTARY_SIZE) / 2 {
            bail!("{NAME}: the tables turn {pairs} pairs, which is too many for an input of shape {:?}", x.dims())
        }
        if offset.checked_add(length).is_none_or(|end| end > positions) {
            bail!("{NAME}: the tables have {positions} positions, but the input has {length} from {offset} on")
        }
        let shape = [&x.dims()[..x.rank() - 1], &[pairs]].concat();
        let fitted = |table: &Tensor| match table.detach().narrow(D::Minus2, offset, length)?.broadcast_as(&shape[..]) {
            Ok(fitted) => Ok(fitted),
            Err(_) => bail!("{NAME}: tables of shape {:?} don't broadcast to an input of {:?}", table.dims(), x.dims()),
        };
        Ok(Self { cos: fitted(cos)?, sin: fitted(sin)?, interleaved, direction: 1.0 })
    }

    /// The result has the memory layout of `x`.
    pub fn apply(&self, x: &Tensor) -> Result<Tensor> {
        check_float(NAME, x.dtype())?;
        let mut op = Op::new(NAME, &[x])?;
        op.save(&self.cos);
        op.save(&self.sin);
        let nesting = Nesting::of_result(x);
        let [stored, cos, sin] = [&x.detach(), &self.cos, &self.sin].map(|tensor| nesting.stored_view(tensor));
        let turned = rotate(&stored?, [&cos?, &sin?], self.interleaved, self.direction)?;

        let places = nesting.places();
        let back = Self { direction: -self.direction, ..self.clone() };
        let stored = op.record(turned, move |grad| {
            Ok(vec![Some(Gradient::made_by_op(back.apply(&nesting.logical_view(&grad)?)?).into())])
        })?;
        permute(&stored, &places[..])
    }
}
