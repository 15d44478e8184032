//! Softmax and its logarithm.

use candle_core::{Result, Tensor};

use super::arithmetic::{mul, scale, sub};
use super::broadcast::sum_along;
use super::composition::fused_op;
use crate::autograd::{Op, Term, Terms, is_recording};
use crate::backend::{Kernel, Launch, cast};
use crate::formula::{Real, Row, RowMap, pass};
use crate::tensor::{Fresh, is_half, resolve_dim};

/// A function of whole rows. Its one option is the sign of the input.
pub struct RowFunction {
    forward: Kernel,
    from_output: Kernel,
    /// The backward pass for half types, whose outputs have lost too many digits.
    from_input: Kernel,
    /// `from_output` in our own ops, given the output, its gradient, the dimension and the sign.
    composed_backward: fn(&Tensor, &Tensor, usize, f64) -> Result<Tensor>,
}

pub static SOFTMAX: RowFunction = RowFunction {
    forward: Kernel::rows::<Softmax, _, _>(),
    from_output: Kernel::rows::<SoftmaxGradFromOutput, _, _>(),
    from_input: Kernel::rows::<SoftmaxGradFromInput, _, _>(),
    composed_backward: |y, grad, dim, sign| {
        let mean = sum_along(&mul(y, grad)?, dim)?;
        scale(&mul(y, &sub(grad, &mean)?)?, sign, y.dtype())
    },
};

pub static LOG_SOFTMAX: RowFunction = RowFunction {
    forward: Kernel::rows::<LogSoftmax, _, _>(),
    from_output: Kernel::rows::<LogSoftmaxGradFromOutput, _, _>(),
    from_input: Kernel::rows::<LogSoftmaxGradFromInput, _, _>(),
    composed_backward: |y, grad, dim, _| {
        let probabilities = SOFTMAX.apply("log_softmax", y, dim as isize, 1.0)?;
        sub(grad, &mul(&probabilities, &sum_along(grad, dim)?)?)
    },
};

impl RowFunction {
    pub fn apply(&'static self, name: &'static str, x: &Tensor, dim: isize, sign: f64) -> Result<Tensor> {
        let dim = resolve_dim(name, x, dim)?;
        let launch = Launch::new(name, &self.forward, x).along(dim)?.options(&[sign]).read(x)?.write(x.dtype());
        if !is_half(x.dtype()) {
            let [y] = launch.run()?;
            return self.record(Op::new(name, &[x])?, y, dim, sign);
        }
        let op = fused_op(name, &[x], move |inputs| Ok(vec![self.apply(name, &inputs[0], dim as isize, sign)?]))?;
        let [y] = launch.run()?;
        let x = x.clone();
        op.record(y, move |grad| fused_terms(name, &self.from_input, [&x, &grad], dim, sign))
    }

    /// Makes `y`, in f32 or f64, this function of the one input of `op`.
    pub fn record(&'static self, op: Op, y: Fresh, dim: usize, sign: f64) -> Result<Tensor> {
        let name = op.name();
        op.record_saving_output(y, move |context, grad| {
            let y = context.output();
            if !is_recording() {
                return fused_terms(name, &self.from_output, [y, &grad], dim, sign);
            }
            // The gradient depends on the input through the output, so that is tracked again.
            let y = self.record(Op::on_edges(name, context.inputs.into()), cast(y, y.dtype())?, dim, sign)?;
            Ok(vec![Some(Term::made_by_op((self.composed_backward)(&y, &grad, dim, sign)?))])
        })
    }
}

fn fused_terms(
    name: &'static str,
    kernel: &'static Kernel,
    [saved, grad]: [&Tensor; 2],
    dim: usize,
    sign: f64,
) -> Result<Terms> {
    let launch = Launch::new(name, kernel, saved).along(dim)?.options(&[sign]);
    let [gradient] = launch.read(saved)?.read(grad)?.write(saved.dtype()).run()?;
    Ok(vec![Some(gradient.into())])
}

/// `x − max`, but 0 for `x = +∞`: in the limit, an infinite element gets all of the row's probability.
#[inline(always)]
pub fn below_max<R: Real>(x: R, max: R) -> R {
    R::select(x.equals(f64::INFINITY), 0.0, x - max)
}

struct Softmax;

impl RowMap<1, 1> for Softmax {
    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 1>, [sign]: [R; 1]) {
        let max = pass!(row.max(|[x]| x * sign));
        // The exponential's scale cancels in the quotient.
        let total = pass!(row.sum_and_keep(|[x]| below_max(x * sign, max).scaled_exp()));
        let inverse_total = R::from(1.0) / total;
        pass!(row.write(|[weight]| ([weight * inverse_total], [])));
    }
}

struct SoftmaxGradFromOutput;

impl RowMap<2, 1> for SoftmaxGradFromOutput {
    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 2>, [sign]: [R; 1]) {
        let [mean] = pass!(row.sums(|[y, grad]| [y * grad]));
        // The gradients are halved, so that a difference of two finite ones can't overflow.
        pass!(row.write(|[y, grad]| ([y * grad.mul_add(0.5, mean * -0.5) * (sign * 2.0)], [])));
    }
}

struct SoftmaxGradFromInput;

impl RowMap<2, 1> for SoftmaxGradFromInput {
    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 2>, [sign]: [R; 1]) {
        let max = pass!(row.max(|[x, _]| x * sign));
        // Gradients are measured from the largest element's, which is nearly their mean if that element dominates.
        // They are halved, so that a difference of two finite ones can't overflow.
        let pivot = pass!(row.max(|[x, grad]| R::select((x * sign).equals(max), grad * 0.5, f64::NEG_INFINITY)));
        let [total] = pass!(row.sums(|[x, _]| [below_max(x * sign, max).scaled_exp()]));
        let inverse_total = R::from(1.0) / total;
        let [mean] = pass!(
            row.sums(|[x, grad]| [below_max(x * sign, max).scaled_exp() * inverse_total * grad.mul_add(0.5, -pivot)])
        );
        pass!(row.write(|[x, grad]| {
            let y = below_max(x * sign, max).scaled_exp() * inverse_total;
            ([y * (grad.mul_add(0.5, -pivot) - mean) * (sign * 2.0)], [])
        }));
    }
}

struct LogSoftmax;

impl RowMap<1, 1> for LogSoftmax {
    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 1>, _: [R; 1]) {
        let max = pass!(row.max(|[x]| x));
        let [total] = pass!(row.sums(|[x]| [below_max(x, max).scaled_exp()]));
        let log_total = (total * R::UNSCALE).ln();
        pass!(row.write(|[x]| ([below_max(x, max) - log_total], [])));
    }
}

struct LogSoftmaxGradFromOutput;

impl RowMap<2, 1> for LogSoftmaxGradFromOutput {
    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 2>, _: [R; 1]) {
        let [total] = pass!(row.sums(|[_, grad]| [grad]));
        pass!(row.write(|[y, grad]| ([(y.scaled_exp() * R::UNSCALE).mul_add(-total, grad)], [])));
    }
}

struct LogSoftmaxGradFromInput;

impl RowMap<2, 1> for LogSoftmaxGradFromInput {
    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 2>, _: [R; 1]) {
        let max = pass!(row.max(|[x, _]| x));
        // The largest elements are summed apart, or a dominant one would round the rest away.
        let [peaks, peaks_grad, rest, rest_grad] = pass!(row.sums(|[x, grad]| {
            let is_peak = x.equals(max);
            let weight = below_max(x, max).scaled_exp() * R::UNSCALE;
            [
                R::select(is_peak, 1.0, 0.0),
                R::select(is_peak, grad, 0.0),
                R::select(is_peak, 0.0, weight),
                R::select(is_peak, 0.0, grad),
            ]
        }));
        let total = peaks + rest;
        let mean = (peaks_grad + rest_grad) / total;
        pass!(row.write(|[x, grad]| {
            let weight = below_max(x, max).scaled_exp() * R::UNSCALE;
            let at_peak = grad.mul_add(rest, grad.mul_add(peaks, -peaks_grad) - rest_grad) / total;
            let gradient = R::select(x.equals(max), at_peak, weight.mul_add(-mean, grad));
            // A wholly masked row has no softmax.
            ([R::select(weight.is_nan(), weight, gradient)], [])
        }));
    }
}
