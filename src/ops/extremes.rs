//! The largest and the smallest elements over any dimensions, and the smooth maximum.

use candle_core::shape::Dims;
use candle_core::{DType, Result, Shape, Tensor, bail};

use super::axes::Axes;
use super::integers::of_integers;
use super::map::Function;
use super::quotient::division;
use super::softmax::below_max;
use crate::autograd::{Op, Term};
use crate::backend::{Combine, Kernel, Mapped, SCALED, filled};
use crate::formula::{Elementwise, Map, Real, lowest_score, mul_or_zero};
use crate::tensor::{Fresh, check_float, compute_dtype};

/// The largest elements over `dims`, and NaN if one is. A tie shares the gradient evenly, as in `torch.amax`.
pub fn max(x: &Tensor, dims: impl Dims) -> Result<Tensor> {
    extreme_over(x, &Axes::new("max", x, dims)?, 1.0)
}

/// [`max`], which keeps those dimensions with a size of 1.
pub fn max_keepdim(x: &Tensor, dims: impl Dims) -> Result<Tensor> {
    extreme_over(x, &Axes::keepdim("max_keepdim", x, dims)?, 1.0)
}

/// The largest of all elements, as a scalar.
pub fn max_all(x: &Tensor) -> Result<Tensor> {
    extreme_over(x, &Axes::all("max_all", x), 1.0)
}

/// The smallest elements over `dims`, as [`max`] gives the largest.
pub fn min(x: &Tensor, dims: impl Dims) -> Result<Tensor> {
    extreme_over(x, &Axes::new("min", x, dims)?, -1.0)
}

/// [`min`], which keeps those dimensions with a size of 1.
pub fn min_keepdim(x: &Tensor, dims: impl Dims) -> Result<Tensor> {
    extreme_over(x, &Axes::keepdim("min_keepdim", x, dims)?, -1.0)
}

/// The smallest of all elements, as a scalar.
pub fn min_all(x: &Tensor) -> Result<Tensor> {
    extreme_over(x, &Axes::all("min_all", x), -1.0)
}

/// The maximum, or with a `sign` of −1 the minimum.
pub fn extreme_over(x: &Tensor, axes: &Axes, sign: f64) -> Result<Tensor> {
    static IS_EQUAL: Kernel = Kernel::map::<IsEqual, _, _, _>();
    let name = axes.name;
    if axes.terms == 0 {
        bail!("{name}: shape {:?} has no element to choose along those dims", x.dims())
    }
    if x.dtype().is_int() {
        return of_integers(name, x, x.dtype(), &|x| extreme_over(x, axes, sign));
    }
    let mut op = Op::new(name, &[x])?;
    let x = op.save(x).detach();
    let values = extremes(name, &x, &axes.kept, sign, x.dtype())?;
    axes.finish(op.record_saving_output(values, move |context, grad| {
        let extremes = context.output();
        let wide = compute_dtype(x.dtype());
        let ties = Mapped { name, kernel: &IS_EQUAL, operands: &[&x, extremes], options: &[], shape: x.shape() };
        let share = division().map(&[&grad, &ties.sum_to(extremes.shape(), wide)?.into_tensor()], wide)?;
        let gradient = Function::new::<AtExtreme, _, _>([]).map(&[&share, &x, extremes], x.dtype())?;
        Ok(vec![Some(Term::made_by_op(gradient))])
    })?)
}

fn extremes(name: &'static str, x: &Tensor, shape: &Shape, sign: f64, dtype: DType) -> Result<Fresh> {
    let identity = Mapped::identity(name, &x);
    let signed = if sign == 1.0 { identity } else { Mapped { kernel: &SCALED, options: &[-1.0], ..identity } };
    signed.reduce_to(shape, Combine::Max, sign, dtype)
}

/// `ln Σ eˣ` over `dims`, with no overflow. It is −∞ for a row of −∞, whose gradient is then 0.
#[doc(alias = "logsumexp")]
pub fn log_sum_exp(x: &Tensor, dims: impl Dims) -> Result<Tensor> {
    log_sum_exp_over(x, &Axes::new("log_sum_exp", x, dims)?)
}

fn log_sum_exp_over(x: &Tensor, axes: &Axes) -> Result<Tensor> {
    check_float(axes.name, x.dtype())?;
    let wide = compute_dtype(x.dtype());
    // Any shift gives the same function, so this one needs no gradient.
    let max = match axes.terms {
        0 => filled(0.0, &axes.kept, wide, x.device())?,
        _ => extremes(axes.name, x, &axes.kept, 1.0, wide)?.into_tensor(),
    };
    let total = Function::new::<ShiftedExp, _, _>([]).sum(&[x, &max], &axes.kept, wide)?;
    axes.finish(Function::new::<ShiftedLog, _, _>([]).map(&[&total, &max], x.dtype())?)
}

struct IsEqual;

impl Map<2, 1, 0> for IsEqual {
    #[inline(always)]
    fn apply<R: Real>([x, extreme]: [R; 2], _: [R; 0]) -> [R; 1] {
        [R::select(x.equals(extreme), 1.0, 0.0)]
    }
}

/// A share of the gradient where `x` is the extreme, and 0 elsewhere.
struct AtExtreme;

impl Elementwise<3> for AtExtreme {
    const NAME: &str = "max";
    const IS_PIECEWISE_LINEAR: bool = true;

    #[inline(always)]
    fn value<R: Real>([share, x, extreme]: [R; 3], _: [R; 0]) -> R {
        R::select(extreme.is_nan(), extreme, R::select(x.equals(extreme), share, 0.0))
    }
}

struct ShiftedExp;

impl Elementwise<2> for ShiftedExp {
    const NAME: &str = "log_sum_exp";

    #[inline(always)]
    fn value<R: Real>([x, max]: [R; 2], _: [R; 0]) -> R {
        below_max(x, max.max(lowest_score::<R>())).scaled_exp() * R::UNSCALE
    }

    #[inline(always)]
    fn backward<R: Real>(by: usize, inputs: [R; 2], grad: R, _: [R; 0]) -> R {
        let term = mul_or_zero(grad, Self::value(inputs, []));
        if by == 0 { term } else { -term }
    }
}

struct ShiftedLog;

impl Elementwise<2> for ShiftedLog {
    const NAME: &str = "log_sum_exp";

    #[inline(always)]
    fn value<R: Real>([total, max]: [R; 2], _: [R; 0]) -> R {
        total.ln() + max
    }
}
