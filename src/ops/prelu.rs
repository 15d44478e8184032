//! The leaky ReLU with a tensor of slopes.

use candle_core::{Result, Tensor, bail};

use super::pair::PairGradients;
use crate::autograd::{Op, Term, prefers_stock_ops};
use crate::backend::{Kernel, Launch, sum_to_shape};
use crate::formula::{Map, Real, leak, leaky, mul_or_zero};
use crate::tensor::{Order, check_same_dtype, compute_dtype};

/// `x` if `x > 0`, and otherwise `weight · x`. The weight has one element, or one for each channel (dimension 1).
///
/// The weight's gradient is summed in a fixed order, so it is the same on every run.
pub fn prelu(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    const FORWARD: Kernel = Kernel::map::<Forward, _, _, _>();
    static BACKWARD: PairGradients = PairGradients::of::<Backward, 0>();

    let count = weight.elem_count();
    let channels = x.dims().get(1).copied().unwrap_or(1);
    if weight.rank() > 1 || (count != 1 && count != channels) {
        bail!(
            "prelu: a weight of shape {:?} doesn't fit the {channels} channels of shape {:?}",
            weight.dims(),
            x.dims()
        )
    }
    check_same_dtype("prelu", ("input", x), ("weight", weight))?;
    let slope_dims = Vec::from_iter((1..x.rank()).map(|dim| if dim == 1 { count } else { 1 }));
    if prefers_stock_ops() && x.dtype().is_float() && x.elem_count() > 0 {
        // Plain ops, whose backward passes are in the graph too.
        let is_positive = x.detach().gt(0.0)?;
        let ones = x.ones_like()?;
        let slopes = weight.reshape(slope_dims)?.broadcast_as(x.shape())?;
        let factor = is_positive.where_cond(&ones, &slopes)?;
        return x * factor;
    }
    let op = Op::new("prelu", &[x, weight]);
    let order = Order::inherited(&[x]);
    let x = op.keep(x);
    let slopes = op.keep(weight).reshape(slope_dims)?;
    let dtype = x.dtype();
    let [y] = Launch::new("prelu", &FORWARD, &x).read(&x)?.read(&slopes)?.write_in(order, dtype).run()?;

    let wanted = [op.wants(0).then_some(dtype), op.wants(1).then_some(compute_dtype(dtype))];
    let weight_shape = weight.shape().clone();
    op.record(y, move |grad| {
        let [by_x, by_slope] = BACKWARD.run("prelu", [&x, &slopes, &grad], &[], wanted)?;
        let by_weight = match by_slope {
            Some(terms) => Some(sum_to_shape(&terms.into_tensor(), slopes.shape(), dtype)?.with_shape(&weight_shape)),
            None => None,
        };
        Ok(vec![by_x.map(Term::from), by_weight.map(Term::from)])
    })
}

struct Forward;

impl Map<2, 1, 0> for Forward {
    #[inline(always)]
    fn apply<R: Real>([x, slope]: [R; 2], _: [R; 0]) -> [R; 1] {
        [leaky(x, slope)]
    }
}

struct Backward;

impl Map<3, 2, 0> for Backward {
    #[inline(always)]
    fn apply<R: Real>([x, slope, grad]: [R; 3], _: [R; 0]) -> [R; 2] {
        [R::select(x.is_nan(), x, leak(x, grad, slope)), R::select(x.greater(0.0), 0.0, mul_or_zero(x, grad))]
    }
}
