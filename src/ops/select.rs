//! Functions that choose each element from one of their operands.

use candle_core::{Result, Tensor, bail};

use super::indices::MAX_EXACT_INDEX;
use super::integers::of_integers;
use super::map::Function;
use super::operand::{Argument, Operand};
use super::unary::Unary;
use crate::backend::arange;
use crate::formula::{Elementwise, Formula, Real};
use crate::tensor::{check_finite_in, check_float, compute_dtype};

/// The larger of each pair, and NaN if either is. A tie shares the gradient evenly.
pub fn maximum(a: &Tensor, b: impl Operand) -> Result<Tensor> {
    extreme("maximum", 1.0).apply(&[a.argument(), b.argument()])
}

/// The smaller of each pair, likewise.
pub fn minimum(a: &Tensor, b: impl Operand) -> Result<Tensor> {
    extreme("minimum", -1.0).apply(&[a.argument(), b.argument()])
}

fn extreme(name: &'static str, sign: f64) -> Function {
    Function::new::<Extreme, _, _>([sign]).named(name)
}

/// `x` held within `low..=high`, and `high` where `low` is above that.
///
/// As in PyTorch, an `x` at a bound gets no gradient if both bounds are numbers, and otherwise half.
pub fn clamp(x: &Tensor, low: impl Operand, high: impl Operand) -> Result<Tensor> {
    clamp_between(x, low.argument(), high.argument())
}

fn clamp_between(x: &Tensor, low: Argument, high: Argument) -> Result<Tensor> {
    match (low, high) {
        (Argument::Number(low), Argument::Number(high)) if !x.dtype().is_int() => {
            Unary::new::<Clamp, 2>([low, high]).apply(x)
        }
        _ => Function::new::<Clamp, 3, 0>([]).apply(&[x.argument(), low, high]),
    }
}

/// `on_true` where the integers of `mask` are not 0, and `on_false` elsewhere. All three broadcast, and two numbers
/// give f32.
pub fn where_cond(mask: &Tensor, on_true: impl Operand, on_false: impl Operand) -> Result<Tensor> {
    choose("where_cond", mask, [on_true.argument(), on_false.argument()])
}

/// `value` where the integers of `mask` are not 0, and `x` elsewhere. All three broadcast.
pub fn masked_fill(x: &Tensor, mask: &Tensor, value: impl Operand) -> Result<Tensor> {
    choose("masked_fill", mask, [value.argument(), x.argument()])
}

fn choose(name: &'static str, mask: &Tensor, [on_true, on_false]: [Argument; 2]) -> Result<Tensor> {
    if let [Argument::Number(number), Argument::Tensor(x)] | [Argument::Tensor(x), Argument::Number(number)] =
        [on_true, on_false]
    {
        check_finite_in(name, number, x.dtype())?;
    }
    Function::new::<Choice, _, _>([]).named(name).apply(&[on_true, on_false, mask.argument()])
}

/// Each matrix of `x` with zeros above its `diagonal`. That is 0 for the main one, and positive above it.
pub fn tril(x: &Tensor, diagonal: isize) -> Result<Tensor> {
    triangle("tril", x, diagonal, 1.0)
}

/// Each matrix of `x` with zeros below its `diagonal`.
pub fn triu(x: &Tensor, diagonal: isize) -> Result<Tensor> {
    triangle("triu", x, diagonal, -1.0)
}

fn triangle(name: &'static str, x: &Tensor, diagonal: isize, sign: f64) -> Result<Tensor> {
    let &[.., rows, columns] = x.dims() else { bail!("{name}: shape {:?} holds no matrix", x.dims()) };
    if rows.max(columns) > MAX_EXACT_INDEX {
        bail!("{name}: a side of shape {:?} is longer than the limit of {MAX_EXACT_INDEX}", x.dims())
    }
    if x.dtype().is_int() {
        return of_integers(name, x, x.dtype(), &|x| triangle(name, x, diagonal, sign));
    }
    check_float(name, x.dtype())?;
    let numbers = arange(rows.max(columns), compute_dtype(x.dtype()), x.device())?;
    let inputs = [x, &numbers.narrow(0, 0, rows)?.unsqueeze(1)?, &numbers.narrow(0, 0, columns)?];
    Function::new::<Triangle, _, _>([sign, sign * diagonal as f64]).named(name).map(&inputs, x.dtype())
}

/// The maximum, or with a sign of −1 the minimum.
struct Extreme;

impl Elementwise<2, 1> for Extreme {
    const NAME: &str = "maximum";
    const IS_PIECEWISE_LINEAR: bool = true;

    #[inline(always)]
    fn value<R: Real>([a, b]: [R; 2], [sign]: [R; 1]) -> R {
        R::select((a * sign).less(b * sign) | b.is_nan(), b, a)
    }

    #[inline(always)]
    fn backward<R: Real>(by: usize, inputs: [R; 2], grad: R, [sign]: [R; 1]) -> R {
        let (own, other) = (inputs[by] * sign, inputs[1 - by] * sign);
        R::select(own.less(other), 0.0, R::select(own.equals(other), grad * 0.5, grad))
    }
}

struct Clamp;

#[inline(always)]
fn clamped<R: Real>(x: R, low: R, high: R) -> R {
    R::select(low.is_nan() | high.is_nan(), f64::NAN, x.clamp(low, high))
}

impl Formula<2> for Clamp {
    const NAME: &str = "clamp";
    const OPTIONS: [&str; 2] = ["low", "high"];
    const IS_PIECEWISE_LINEAR: bool = true;

    #[inline(always)]
    fn value<R: Real>(x: R, [low, high]: [R; 2]) -> R {
        clamped(x, low, high)
    }

    #[inline(always)]
    fn backward<R: Real>(x: R, grad: R, [low, high]: [R; 2]) -> R {
        R::select(x.greater(low) & x.less(high), grad, 0.0)
    }
}

impl Elementwise<3> for Clamp {
    const NAME: &str = "clamp";
    const IS_PIECEWISE_LINEAR: bool = true;

    #[inline(always)]
    fn value<R: Real>([x, low, high]: [R; 3], _: [R; 0]) -> R {
        clamped(x, low, high)
    }

    #[inline(always)]
    fn backward<R: Real>(by: usize, [x, low, high]: [R; 3], grad: R, _: [R; 0]) -> R {
        let (is_chosen, is_tied) = match by {
            0 => (!(x.less(low) | x.greater(high) | low.greater(high)) | x.is_nan(), x.equals(low) | x.equals(high)),
            1 => (x.less(low) & low.less_eq(high), x.equals(low)),
            _ => ((x.greater(high) & !low.is_nan()) | low.greater(high), x.equals(high)),
        };
        R::select(is_tied & low.less(high), grad * 0.5, R::select(is_chosen, grad, 0.0))
    }
}

struct Choice;

impl Elementwise<3> for Choice {
    const NAME: &str = "where_cond";
    const READS: [[bool; 3]; 3] = [[false, false, true]; 3];
    const MASKS: &[usize] = &[2];
    const IS_PIECEWISE_LINEAR: bool = true;

    #[inline(always)]
    fn value<R: Real>([on_true, on_false, mask]: [R; 3], _: [R; 0]) -> R {
        R::select(mask.equals(0.0), on_false, on_true)
    }

    #[inline(always)]
    fn backward<R: Real>(by: usize, [.., mask]: [R; 3], grad: R, _: [R; 0]) -> R {
        if by == 0 { R::select(mask.equals(0.0), 0.0, grad) } else { R::select(mask.equals(0.0), grad, 0.0) }
    }
}

/// The lower triangle, or with a sign of −1 the upper. The numbers of the rows and the columns are inputs.
struct Triangle;

impl Elementwise<3, 2> for Triangle {
    const NAME: &str = "tril";
    const READS: [[bool; 3]; 3] = [[false, true, true]; 3];
    const IS_PIECEWISE_LINEAR: bool = true;

    #[inline(always)]
    fn value<R: Real>([x, row, column]: [R; 3], [sign, signed_diagonal]: [R; 2]) -> R {
        R::select(((column - row) * sign).less_eq(signed_diagonal), x, 0.0)
    }

    #[inline(always)]
    fn backward<R: Real>(by: usize, [_, row, column]: [R; 3], grad: R, options: [R; 2]) -> R {
        if by == 0 { Self::value([grad, row, column], options) } else { R::from(0.0) }
    }
}
