//! The leaky ReLU with a tensor of slopes.

use candle_core::{DType, Result, Tensor, bail};

use crate::autograd::{keeps_backward_graph, record};
use crate::backend::{Kernel, Launch, sum_columns, sum_rows};
use crate::formula::{Map, Real, leak, leaky, mul_or_zero};
use crate::tensor::{check_same_dtype, compute_dtype};

/// `x` if `x > 0`, and otherwise `weight · x`. The weight has one element, or one for each channel (dimension 1).
///
/// The weight's gradient is summed in a fixed order, so it is the same on every run.
pub fn prelu(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    const FORWARD: Kernel = Kernel::map::<Forward, _, _, _>();
    const BACKWARD: Kernel = Kernel::map::<Backward, _, _, _>();

    let (count, channels) = (weight.elem_count(), x.dims().get(1).copied().unwrap_or(1));
    if weight.rank() > 1 || (count != 1 && count != channels) {
        bail!(
            "prelu: a weight of shape {:?} doesn't fit the {channels} channels of shape {:?}",
            weight.dims(),
            x.dims()
        )
    }
    check_same_dtype("prelu", ("input", x), ("weight", weight))?;
    let spread = Vec::from_iter((1..x.rank()).map(|dim| if dim == 1 { count } else { 1 }));
    if keeps_backward_graph() && x.dtype().is_float() && x.elem_count() > 0 {
        // Plain ops, whose backward passes are in the graph too.
        let factor =
            x.detach().gt(0.0)?.where_cond(&x.ones_like()?, &weight.reshape(spread)?.broadcast_as(x.shape())?)?;
        return x * factor;
    }
    let slopes = weight.detach().reshape(spread)?;
    let [y] = Launch::new("prelu", &FORWARD, x).read(x)?.read(&slopes)?.write(x.dtype()).run()?;

    let (input, shape, learnt) = (x.detach(), weight.shape().clone(), weight.track_op());
    record("prelu", &[x, weight], y, move |_, grad| {
        let launch = Launch::new("prelu", &BACKWARD, &input).read(&input)?.read(&slopes)?.read(grad)?;
        let [by_x, terms] = launch.write(input.dtype()).write(compute_dtype(input.dtype())).run()?;
        let by_weight = learnt.then(|| sum_by_channel(&terms.into_tensor(), count, input.dtype())?.reshape(&shape));
        Ok(vec![Some(by_x.into_tensor()), by_weight.transpose()?])
    })
}

fn sum_by_channel(terms: &Tensor, channels: usize, dtype: DType) -> Result<Tensor> {
    let (batch, sample) = match terms.dims() {
        [batch, sample @ ..] if !sample.is_empty() => (*batch, sample.iter().product()),
        _ => (1, terms.elem_count()),
    };
    let by_position = sum_columns(&terms.reshape((batch, sample))?, terms.dtype())?;
    Ok(sum_rows(&by_position.reshape((channels, sample / channels.max(1)))?, 1, dtype)?.into_tensor())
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
