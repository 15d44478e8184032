//! The leaky ReLU with a tensor of slopes.

use candle_core::{Result, Shape, Tensor, bail};

use super::arithmetic::{add, mul};
use super::composition::fused_op;
use super::mask::mask;
use super::pair::PairGradients;
use super::views::reshape;
use crate::autograd::Term;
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
    let slope_shape = Shape::from(slope_dims);
    let slopes = weight.detach().reshape(&slope_shape)?;
    let op = fused_op("prelu", &[x, weight], move |inputs| composed(&inputs[0], &reshape(&inputs[1], &slope_shape)?))?;
    let order = Order::inherited(&[x]);
    let x = x.clone();
    let dtype = x.dtype();
    let [y] = Launch::new("prelu", &FORWARD, &x).read(&x)?.read(&slopes)?.write_in(order, dtype).run()?;

    let grad_dtypes = [op.needs_grad(0).then_some(dtype), op.needs_grad(1).then_some(compute_dtype(dtype))];
    let weight_shape = weight.shape().clone();
    op.record(y, move |grad| {
        let [by_x, by_slope] = BACKWARD.run("prelu", [&x, &slopes, &grad], &[], grad_dtypes)?;
        let by_weight = match by_slope {
            Some(terms) => Some(sum_to_shape(&terms.into_tensor(), slopes.shape(), dtype)?.with_shape(&weight_shape)),
            None => None,
        };
        Ok(vec![by_x.map(Term::from), by_weight.map(Term::from)])
    })
}

fn composed(x: &Tensor, slopes: &Tensor) -> Result<Vec<Tensor>> {
    const SIDES: Kernel = Kernel::map::<Sides, _, _, _>();
    let sides = Launch::new("prelu", &SIDES, x).read(x)?.write(x.dtype()).write(x.dtype()).run()?;
    let [above, below] = sides.map(|side| mask("prelu", x, side.into_tensor()));
    Ok(vec![add(&above?, &mul(&below?, slopes)?)?])
}

/// 1 where `x` is above zero and 0 elsewhere, and the reverse. NaN stays NaN.
struct Sides;

impl Map<1, 2, 0> for Sides {
    #[inline(always)]
    fn apply<R: Real>([x]: [R; 1], _: [R; 0]) -> [R; 2] {
        let is_above = R::select(x.is_nan(), x, R::select(x.greater(0.0), 1.0, 0.0));
        [is_above, R::from(1.0) - is_above]
    }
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
