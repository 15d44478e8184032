//! The product with constants, some of which drop their elements.

use candle_core::{Result, Tensor};

use crate::autograd::{Op, Term};
use crate::backend::{Kernel, Launch};
use crate::formula::{Map, Real, mul_or_zero};
use crate::tensor::Order;

struct Masked;

impl Map<2, 1, 0> for Masked {
    #[inline(always)]
    fn apply<R: Real>([x, factor]: [R; 2], _: [R; 0]) -> [R; 1] {
        [mul_or_zero(x, factor)]
    }
}

/// `x · factors`, rounded once, where zero times infinity is zero. The factors, in any float dtype, broadcast to `x`.
pub fn mask(name: &'static str, x: &Tensor, factors: Tensor) -> Result<Tensor> {
    const KERNEL: Kernel = Kernel::map::<Masked, _, _, _>();
    let launch = Launch::new(name, &KERNEL, x).read(x)?.read(&factors)?;
    let [product] = launch.write_in(Order::inherited(&[x]), x.dtype()).run()?;
    Op::new(name, &[x])?
        .record(product, move |grad| Ok(vec![Some(Term::made_by_op(mask(name, &grad, factors.clone())?))]))
}
