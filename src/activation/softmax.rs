//! Activations over a dimension.

use candle_core::{Result, Tensor, bail};

use super::declare::{forward_by, module};
use super::resolve_dim;
use crate::config::options;
use crate::kernel::{Kernel, Launch, Real, Row, RowMap, pass, record};

macro_rules! over_a_dimension {
    ($(#[$doc:meta])* $name:ident, $function:ident, $options:ident, $kernels:ident, sign: $sign:literal) => {
        options! {
            #[doc = concat!("The options of [`", stringify!($name), "`] and [`", stringify!($function), "`].")]
            #[derive(Copy)]
            $options {
                /// The dimension to normalise, counted from the end if negative. With none, PyTorch's old rule
                /// applies: 0 for a rank of 0, 1 or 3, and otherwise 1.
                dim: Option<isize> as isize = None,
            }
        }

        module! {
            $(#[$doc])*
            #[derive(Default)]
            $name($options) {}
        }
        forward_by!($name, $function);

        $(#[$doc])*
        pub fn $function(x: &Tensor, options: $options) -> Result<Tensor> {
            let dim = options.dim.unwrap_or(if matches!(x.rank(), 0 | 1 | 3) { 0 } else { 1 });
            normalise(stringify!($function), &$kernels, x, dim, $sign)
        }
    };
}

over_a_dimension! {
    /// `eˣ / Σ eˣ` along a dimension. As in PyTorch, `-inf` masks an element, and a wholly masked row is NaN.
    Softmax, softmax, SoftmaxOptions, SOFTMAX, sign: 1.0
}

over_a_dimension! {
    /// `softmax(−x)`.
    Softmin, softmin, SoftminOptions, SOFTMAX, sign: -1.0
}

over_a_dimension! {
    /// `x − ln Σ eˣ` along a dimension.
    LogSoftmax, log_softmax, LogSoftmaxOptions, LOG_SOFTMAX, sign: 1.0
}

options! {
    /// The options of [`Softmax2d`] and [`softmax2d`]. There are none.
    #[derive(Copy)]
    Softmax2dOptions {}
}

module! {
    /// The softmax over the channels of `(C, H, W)` or `(N, C, H, W)`.
    #[derive(Default)]
    Softmax2d(Softmax2dOptions) {}
}
forward_by!(Softmax2d, softmax2d);

/// The softmax over the channels of `(C, H, W)` or `(N, C, H, W)`.
pub fn softmax2d(x: &Tensor, _: Softmax2dOptions) -> Result<Tensor> {
    if !matches!(x.rank(), 3 | 4) {
        bail!("softmax2d: the input must have rank 3 or 4, but has shape {:?}", x.dims())
    }
    normalise("softmax2d", &SOFTMAX, x, -3, 1.0)
}

/// The forward kernel, and the backward one, which reads the output.
static SOFTMAX: [Kernel; 2] = [Kernel::rows::<Shares, 1, 1>(), Kernel::rows::<Shares, 2, 1>()];
static LOG_SOFTMAX: [Kernel; 2] = [Kernel::rows::<LogShares, 1, 1>(), Kernel::rows::<LogShares, 2, 1>()];

fn normalise(
    name: &'static str,
    [forward, backward]: &'static [Kernel; 2],
    x: &Tensor,
    dim: isize,
    sign: f64,
) -> Result<Tensor> {
    let dim = resolve_dim(name, x, dim)?;
    let [y] = Launch::new(name, forward, x).along(dim).options(&[sign]).read(x)?.write(x.dtype()).run()?;
    record(name, &[x], y, move |y, grad| {
        let launch = Launch::new(name, backward, y).along(dim).options(&[sign]);
        let [gradient] = launch.read(y)?.read(grad)?.write(y.dtype()).run()?;
        Ok(vec![Some(gradient.into_tensor())])
    })
}

/// `x − max`. In the limit an infinite element takes the whole row, so for it this is 0.
#[inline(always)]
pub(crate) fn below_max<R: Real>(x: R, max: R) -> R {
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
