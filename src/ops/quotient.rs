//! Quotients and powers of two tensors.

use candle_core::{Result, Tensor};

use super::map::Function;
use super::math::powf;
use super::operand::{Argument, Operand};
use crate::formula::{Elementwise, Real, exponent_slope, mul_or_zero, power_slope};

/// `a / b`, for floats of one dtype whose shapes broadcast.
pub fn div(a: &Tensor, b: impl Operand) -> Result<Tensor> {
    division().apply(&[a.argument(), b.argument()])
}

/// `number / x`.
pub fn number_over(number: f64, x: &Tensor) -> Result<Tensor> {
    division().apply(&[number.argument(), x.argument()])
}

pub fn division() -> Function {
    Function::new::<Quotient, _, _>([])
}

/// `base` to the power `exponent`, likewise. A negative base needs a whole exponent.
pub fn pow(base: &Tensor, exponent: impl Operand) -> Result<Tensor> {
    match exponent.argument() {
        Argument::Number(exponent) => powf(base, exponent),
        exponent => power().apply(&[base.argument(), exponent]),
    }
}

fn power() -> Function {
    Function::new::<Power, _, _>([])
}

struct Quotient;

impl Elementwise<2> for Quotient {
    const NAME: &str = "div";
    const READS: [[bool; 2]; 2] = [[false, true], [true, true]];

    #[inline(always)]
    fn value<R: Real>([a, b]: [R; 2], _: [R; 0]) -> R {
        a / b
    }

    #[inline(always)]
    fn backward<R: Real>(by: usize, [a, b]: [R; 2], grad: R, _: [R; 0]) -> R {
        // The square of `b` could overflow.
        if by == 0 { grad / b } else { -mul_or_zero(grad, a / b / b) }
    }
}

struct Power;

impl Elementwise<2> for Power {
    const NAME: &str = "pow";

    #[inline(always)]
    fn value<R: Real>([x, y]: [R; 2], _: [R; 0]) -> R {
        x.powf(y)
    }

    #[inline(always)]
    fn backward<R: Real>(by: usize, [x, y]: [R; 2], grad: R, _: [R; 0]) -> R {
        mul_or_zero(grad, if by == 0 { power_slope(x, y) } else { exponent_slope(x, y, x.powf(y)) })
    }
}
