//! Sums, means and variances over any dimensions. Half types are summed in f32 and rounded once.

use candle_core::shape::Dims;
use candle_core::{DType, Result, Tensor};

use super::axes::Axes;
use super::broadcast::{quotient_of_sum, sum_to};
use super::integers::{check_summable, of_integers};
use super::map::Function;
use crate::formula::{Elementwise, Real};
use crate::tensor::{check_float, compute_dtype};

/// The sums over `dims`. Integers give i64.
pub fn sum(x: &Tensor, dims: impl Dims) -> Result<Tensor> {
    sum_over(x, &Axes::new("sum", x, dims)?)
}

/// [`sum`], which keeps those dimensions with a size of 1.
pub fn sum_keepdim(x: &Tensor, dims: impl Dims) -> Result<Tensor> {
    sum_over(x, &Axes::keepdim("sum_keepdim", x, dims)?)
}

/// The sum of all elements, as a scalar.
pub fn sum_all(x: &Tensor) -> Result<Tensor> {
    sum_over(x, &Axes::all("sum_all", x))
}

fn sum_over(x: &Tensor, axes: &Axes) -> Result<Tensor> {
    if x.dtype().is_int() {
        return of_integers(axes.name, x, DType::I64, &|x| {
            check_summable(axes.name, x).and_then(|()| sum_over(x, axes))
        });
    }
    check_float(axes.name, x.dtype())?;
    axes.finish(sum_to(x, &axes.kept, x.dtype())?)
}

/// The means over `dims`. That of nothing is NaN.
pub fn mean(x: &Tensor, dims: impl Dims) -> Result<Tensor> {
    mean_over(x, &Axes::new("mean", x, dims)?)
}

/// [`mean`], which keeps those dimensions with a size of 1.
pub fn mean_keepdim(x: &Tensor, dims: impl Dims) -> Result<Tensor> {
    mean_over(x, &Axes::keepdim("mean_keepdim", x, dims)?)
}

/// The mean of all elements, as a scalar.
pub fn mean_all(x: &Tensor) -> Result<Tensor> {
    mean_over(x, &Axes::all("mean_all", x))
}

fn mean_over(x: &Tensor, axes: &Axes) -> Result<Tensor> {
    check_float(axes.name, x.dtype())?;
    axes.finish(quotient_of_sum(x, &axes.kept, axes.terms as f64, x.dtype())?)
}

/// The variances over `dims`, with one less than the number of terms as the divisor.
pub fn var(x: &Tensor, dims: impl Dims) -> Result<Tensor> {
    variance_over(x, &Axes::new("var", x, dims)?)
}

/// [`var`], which keeps those dimensions with a size of 1.
pub fn var_keepdim(x: &Tensor, dims: impl Dims) -> Result<Tensor> {
    variance_over(x, &Axes::keepdim("var_keepdim", x, dims)?)
}

fn variance_over(x: &Tensor, axes: &Axes) -> Result<Tensor> {
    check_float(axes.name, x.dtype())?;
    let wide = compute_dtype(x.dtype());
    let mean = quotient_of_sum(x, &axes.kept, axes.terms as f64, wide)?;
    let squares = Function::new::<SquaredDeviation, _, _>([]).sum(&[x, &mean], &axes.kept, wide)?;
    axes.finish(quotient_of_sum(&squares, &axes.kept, axes.terms.saturating_sub(1) as f64, x.dtype())?)
}

struct SquaredDeviation;

impl Elementwise<2> for SquaredDeviation {
    const NAME: &str = "var";

    #[inline(always)]
    fn value<R: Real>([x, mean]: [R; 2], _: [R; 0]) -> R {
        (x - mean).square()
    }

    #[inline(always)]
    fn backward<R: Real>(by: usize, [x, mean]: [R; 2], grad: R, _: [R; 0]) -> R {
        grad * (x - mean) * if by == 0 { 2.0 } else { -2.0 }
    }
}
