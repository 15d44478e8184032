//! Ops that are linear in their one input. The backward pass of such a map is its transpose, and that of the transpose
//! is the map again, so two kernels give every derivative.

use std::sync::Arc;

use candle_core::{Result, Tensor};

use crate::autograd::{Gradient, Op, Term, Terms, requires_grad};
use crate::backend::cast_in;
use crate::tensor::Order;

/// Both methods take an untracked tensor, and give one in storage of its own.
pub trait LinearMap: Send + Sync + 'static {
    fn apply(&self, x: &Tensor) -> Result<Tensor>;

    fn apply_transposed(&self, grad: &Tensor) -> Result<Tensor>;
}

/// The backward closure of an op whose derivative is `map`.
pub fn backward_of(name: &'static str, map: impl LinearMap) -> impl Fn(Gradient) -> Result<Terms> + Send + Sync {
    let map: Arc<dyn LinearMap> = Arc::new(map);
    move |grad| terms(name, &map, &grad, true)
}

fn terms(name: &'static str, map: &Arc<dyn LinearMap>, grad: &Tensor, is_transposed: bool) -> Result<Terms> {
    let mut mapped = if is_transposed { map.apply_transposed(&grad.detach())? } else { map.apply(&grad.detach())? };
    if requires_grad(grad) {
        let map = map.clone();
        let values = cast_in(Order::inherited(&[&mapped]), &mapped, mapped.dtype())?;
        mapped = Op::new(name, &[grad])?.record(values, move |outer| terms(name, &map, &outer, !is_transposed))?;
    }
    Ok(vec![Some(Term::made_by_op(mapped))])
}
