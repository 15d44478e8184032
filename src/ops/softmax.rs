//! Softmax and its logarithm.

use candle_core::{Result, Tensor};

use crate::autograd::record;
use crate::backend::{Kernel, Launch};
use crate::formula::{Real, Row, RowMap, pass};
use crate::tensor::resolve_dim;

/// The forward kernel, and the backward one, which reads the output.
pub static SOFTMAX: [Kernel; 2] = [Kernel::rows::<Shares, 1, 1>(), Kernel::rows::<Shares, 2, 1>()];
pub static LOG_SOFTMAX: [Kernel; 2] = [Kernel::rows::<LogShares, 1, 1>(), Kernel::rows::<LogShares, 2, 1>()];

pub fn normalise(
    name: &'static str,
    [forward, backward]: &'static [Kernel; 2],
    x: &Tensor,
    dim: isize,
    sign: f64,
) -> Result<Tensor> {
    let dim = resolve_dim(name, x, dim)?;
    let [y] = Launch::new(name, forward, x).along(dim)?.options(&[sign]).read(x)?.write(x.dtype()).run()?;
    record(name, &[x], y, move |y, grad| {
        let options = [sign];
        let launch = Launch::new(name, backward, y).along(dim)?.options(&options);
        let [gradient] = launch.read(y)?.read(grad)?.write(y.dtype()).run()?;
        Ok(vec![Some(gradient.into_tensor())])
    })
}

/// `x − max`. In the limit an infinite element takes the whole row, so for it this is 0.
#[inline(always)]
pub fn below_max<R: Real>(x: R, max: R) -> R {
    R::select(x.equals(f64::INFINITY), 0.0, x - max)
}

struct Shares;

impl RowMap<1, 1> for Shares {
    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 1>, [sign]: [R; 1]) {
        let max = pass!(row.max(|[x]| x * sign));
        // The exponential's scale cancels in the quotient.
        let total = pass!(row.sum_and_keep(|[x]| below_max(x * sign, max).scaled_exp()));
        let share = R::from(1.0) / total;
        pass!(row.write(|[weight]| ([weight * share], [])));
    }
}

impl RowMap<2, 1> for Shares {
    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 2>, [sign]: [R; 1]) {
        let [mean] = pass!(row.sums(|[y, grad]| [y * grad]));
        // In halves, so that a difference of two finite gradients can't overflow.
        pass!(row.write(|[y, grad]| ([y * grad.mul_add(0.5, mean * -0.5) * (sign * 2.0)], [])));
    }
}

struct LogShares;

impl RowMap<1, 1> for LogShares {
    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 1>, _: [R; 1]) {
        let max = pass!(row.max(|[x]| x));
        let [total] = pass!(row.sums(|[x]| [below_max(x, max).scaled_exp()]));
        let log_total = (total * R::UNSCALE).ln();
        pass!(row.write(|[x]| ([below_max(x, max) - log_total], [])));
    }
}

impl RowMap<2, 1> for LogShares {
    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 2>, _: [R; 1]) {
        let [total] = pass!(row.sums(|[_, grad]| [grad]));
        pass!(row.write(|[y, grad]| ([(y.scaled_exp() * R::UNSCALE).mul_add(-total, grad)], [])));
    }
}
