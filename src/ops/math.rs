//! The elementary functions of one tensor.

use std::f64::consts::FRAC_2_SQRT_PI;

use candle_core::{Result, Tensor};

use super::unary::Unary;
use crate::formula::{Decay, Formula, Real, mul_or_zero, polynomial, power_slope};
use crate::tensor::check_float;

/// Each row gives a function, its formula's name, its value and its slope.
macro_rules! functions {
    ($($(#[$doc:meta])* $function:ident, $formula:ident $(: $is_piecewise_linear:ident)?, |$x:ident| $value:expr, $slope:expr;)*) => {$(
        $(#[$doc])*
        pub fn $function(x: &Tensor) -> Result<Tensor> {
            Unary::new::<$formula, 0>([]).apply(x)
        }

        struct $formula;

        impl Formula for $formula {
            const NAME: &str = stringify!($function);
            const OPTIONS: [&str; 0] = [];
            $(const $is_piecewise_linear: bool = true;)?

            #[inline(always)]
            fn value<R: Real>($x: R, _: [R; 0]) -> R {
                $value
            }

            #[inline(always)]
            fn backward<R: Real>($x: R, grad: R, _: [R; 0]) -> R {
                mul_or_zero(grad, $slope)
            }
        }
    )*};
}

functions! {
    /// `|x|`, with slope 0 at 0.
    abs, Abs: IS_PIECEWISE_LINEAR, |x| x.abs(), sign(x);
    /// `x²`.
    sqr, Sqr, |x| x * x, x * 2.0;
    /// `√x`.
    sqrt, Sqrt, |x| x.sqrt(), R::from(0.5) / x.sqrt();
    /// `1 / √x`.
    rsqrt, Rsqrt, |x| inverse(x.sqrt()), cube(inverse(x.sqrt())) * -0.5;
    /// `1 / x`.
    recip, Recip, |x| inverse(x), -inverse(x).square();
    /// `eˣ`.
    exp, Exp, |x| x.exp(), x.exp();
    /// `eˣ − 1`, which keeps its digits near 0.
    expm1, Expm1, |x| x.exp_m1(), x.exp();
    /// The natural logarithm.
    log, Log, |x| x.ln(), inverse(x);
    /// `ln(1 + x)`, which keeps its digits near 0.
    log1p, Log1p, |x| x.ln_1p(), inverse(x + 1.0);
    /// The sine, as accurate as [`Real::sin`](crate::Real::sin).
    sin, Sin, |x| x.sin(), x.cos();
    /// The cosine, likewise.
    cos, Cos, |x| x.cos(), -x.sin();
    /// The error function, within 4 ULP.
    erf, Erf, |x| error_function(x), Decay::of(x * x).multiply(R::from(FRAC_2_SQRT_PI));
}

/// `x` to the power `exponent`. A negative `x` needs a whole one.
pub fn powf(x: &Tensor, exponent: f64) -> Result<Tensor> {
    check_float("powf", x.dtype())?;
    // These round better, and PyTorch takes them too.
    match exponent {
        2.0 => sqr(x),
        0.5 => sqrt(x),
        -0.5 => rsqrt(x),
        -1.0 => recip(x),
        1.0 | 3.0 | 4.0 => Unary::new::<SmallPower, 1>([exponent]).apply(x),
        _ => Unary::new::<Power, 1>([exponent]).apply(x),
    }
}

struct Power;

impl Formula<1> for Power {
    const NAME: &str = "powf";
    const OPTIONS: [&str; 1] = ["exponent"];

    #[inline(always)]
    fn value<R: Real>(x: R, [exponent]: [R; 1]) -> R {
        x.powf(exponent)
    }

    #[inline(always)]
    fn backward<R: Real>(x: R, grad: R, [exponent]: [R; 1]) -> R {
        mul_or_zero(grad, power_slope(x, exponent))
    }
}

/// The first, the third or the fourth power.
struct SmallPower;

impl Formula<1> for SmallPower {
    const NAME: &str = "powf";
    const OPTIONS: [&str; 1] = ["exponent"];

    #[inline(always)]
    fn value<R: Real>(x: R, [exponent]: [R; 1]) -> R {
        R::select(exponent.equals(1.0), x, x * x * R::select(exponent.equals(3.0), x, x * x))
    }
}

#[inline(always)]
fn inverse<R: Real>(x: R) -> R {
    R::from(1.0) / x
}

#[inline(always)]
fn cube<R: Real>(x: R) -> R {
    x * x * x
}

/// −1, 0 or 1.
#[inline(always)]
pub fn sign<R: Real>(x: R) -> R {
    R::select(x.less(0.0), -1.0, R::select(x.greater(0.0), 1.0, 0.0))
}

/// `erf(x) / x` as its Taylor series in `x²`. Up to ½, seven terms are enough for f32, and all for f64.
const ERF: [f64; 13] = {
    let mut coefficients = [0.0; 13];
    let mut term = FRAC_2_SQRT_PI;
    let mut n = 0;
    while n < coefficients.len() {
        coefficients[n] = term / (2 * n + 1) as f64;
        n += 1;
        term /= -(n as f64);
    }
    coefficients
};

#[inline(always)]
fn error_function<R: Real>(x: R) -> R {
    // Near 0, `1 − erfc` would lose every digit.
    let series = x * polynomial(x * x, if R::IS_F64 { &ERF } else { &ERF[..7] });
    R::select(x.abs().less(0.5), series, (R::from(1.0) - x.abs().erfc()) * R::select(x.less(0.0), -1.0, 1.0))
}
