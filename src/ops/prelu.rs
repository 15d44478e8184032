//! The leaky ReLU with a tensor of slopes.

use candle_core::{Result, Shape, Tensor, bail};

use super::arithmetic::{add, mul, mul_as};
use super::broadcast::sum_to;
use super::mask::mask;
use super::pair::PairGradients;
use super::views::reshape;
use crate::autograd::{Op, Term, Terms, creates_graph};
use crate::backend::{Kernel, Launch, sum_to_shape};
use crate::formula::{Map, Real, leak, leaky, mul_or_zero};
use crate::tensor::{Fresh, Order, check_same_dtype, compute_dtype};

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
    let op = Op::new("prelu", &[x, weight]).twice_differentiable();
    let order = Order::inherited(&[x]);
    let x = op.save(x);
    let slopes = op.save(weight).reshape(slope_dims)?;
    let dtype = x.dtype();
    let [y] = Launch::new("prelu", &FORWARD, &x).read(&x)?.read(&slopes)?.write_in(order, dtype).run()?;

    let grad_dtypes = [op.needs_grad(0).then_some(dtype), op.needs_grad(1).then_some(compute_dtype(dtype))];
    let weight_shape = weight.shape().clone();
    op.record(y, move |grad| {
        if creates_graph() {
            return composed_backward(&x, &slopes, &grad, &weight_shape);
        }
        let [by_x, by_slope] = BACKWARD.run("prelu", [&x, &slopes, &grad], &[], grad_dtypes)?;
        let by_weight = match by_slope {
            Some(terms) => Some(sum_to_shape(&terms.into_tensor(), slopes.shape(), dtype)?.with_shape(&weight_shape)),
            None => None,
        };
        Ok(vec![by_x.map(Term::from), by_weight.map(Term::from)])
    })
}

/// The backward pass from ops that can be differentiated again.
fn composed_backward(x: &Tensor, slopes: &Tensor, grad: &Tensor, weight_shape: &Shape) -> Result<Terms> {
    const SIDES: Kernel = Kernel::map::<Sides, _, _, _>();
    let dtype = x.dtype();
    let wide = compute_dtype(dtype);
    let sides = Launch::new("prelu", &SIDES, x).read(x)?.write(dtype).write(dtype).run()?;
    let [is_above, is_below] = sides.map(Fresh::into_tensor);
    let grad_above = mask("prelu", grad, is_above, false)?;
    let grad_below = mask("prelu", grad, is_below.clone(), false)?;
    let x_below = mask("prelu", x, is_below, false)?;
    let by_x = add(&grad_above, &mul(&grad_below, slopes)?)?;
    let by_slopes = sum_to(&mul_as(&grad_below, &x_below, x.shape(), wide)?, slopes.shape(), dtype)?;
    Ok(vec![Some(Term::made_by_op(by_x)), Some(Term::made_by_op(reshape(&by_slopes, weight_shape)?))])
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
