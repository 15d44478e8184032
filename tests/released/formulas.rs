//! A user's own activation: `Formula`, `Real`, `Custom` and `check_gradient`.

use std::f64::consts::SQRT_2;

use candle_core::{Module, Result, Tensor};
use candle_layers::{Custom, Formula, Layer, Real, check_gradient};

use crate::check::{close, logistic, near, normal_cdf, shareable, variable, vector};

/// A row is `an expression in a Real => the same in plain f64`. Each runs on `f64` itself, and in a kernel for each
/// precision. The rows share one formula, whose option picks a row, because kernels are slow to compile.
macro_rules! expressions {
    ($x:ident in $points:expr; $($real:expr => $plain:expr,)*) => {{
        struct Rows;

        impl candle_layers::Formula<1> for Rows {
            const NAME: &str = "Rows";
            const OPTIONS: [&str; 1] = ["row"];

            fn value<R: candle_layers::Real>($x: R, [row]: [R; 1]) -> R {
                let mut picked = $x;
                for (index, value) in [$($real),*].into_iter().enumerate() {
                    picked = R::select(row.equals(index as f64), value, picked);
                }
                picked
            }
        }

        let plain = $points.map(|$x: f64| [$($plain),*]);
        for row in 0..plain[0].len() {
            let (options, expected) = ([row as f64], plain.map(|values| values[row]));
            let scalars = $points.map(|x: f64| <Rows as candle_layers::Formula<1>>::value(x, options));
            $crate::check::close(&$crate::check::vector(&scalars), &expected);
            for dtype in [candle_core::DType::F32, candle_core::DType::F64] {
                let x = $crate::check::vector(&$points).to_dtype(dtype)?;
                $crate::check::close(&x.apply(&candle_layers::Custom::new(Rows, options)?)?, &expected);
            }
        }
    }};
}
pub(crate) use expressions;

/// `a·x + b`, with the derivative left to the crate.
struct Line;

impl Formula<2> for Line {
    const NAME: &'static str = "Line";
    const OPTIONS: [&'static str; 2] = ["a", "b"];

    fn value<R: Real>(x: R, [a, b]: [R; 2]) -> R {
        a * x + b
    }
}

/// `|x|`, with a backward pass of its own that is not the derivative. It relies on `N` defaulting to 0.
struct StraightThrough;

impl Formula for StraightThrough {
    const NAME: &'static str = "StraightThrough";
    const OPTIONS: [&'static str; 0] = [];

    fn value<R: Real>(x: R, _: [R; 0]) -> R {
        x.abs()
    }

    fn backward<R: Real>(_: R, grad: R, _: [R; 0]) -> R {
        grad
    }
}

fn indicator<R: Real>(mask: R::Mask) -> R {
    R::select(mask, 1.0, R::from(0.0))
}

/// Uses its first mask twice, so masks must be `Copy`.
fn exactly_one<R: Real>(a: R::Mask, b: R::Mask) -> R {
    indicator((a | b) & !(a & b))
}

pub fn run() -> Result<()> {
    real()?;
    custom()
}

fn real() -> Result<()> {
    // 0.5 is a point, so that strict and loose comparisons differ.
    expressions! {
        x in [-1.5, 0.25, 0.5, 2.0];
        -x => -x,
        R::from(3.0) => 3.0,
        x + x * x => x + x * x,
        x - R::from(1.0) / x => x - 1.0 / x,
        (x + 1.0) * 3.0 => (x + 1.0) * 3.0,
        (x - 1.0) / 4.0 => (x - 1.0) / 4.0,
        x.mul_add(x, 2.0) => x * x + 2.0,
        x.mul_add(2.0, x) => 3.0 * x,
        x.square() => x * x,
        x.abs() => x.abs(),
        x.abs().sqrt() => x.abs().sqrt(),
        x.exp() => x.exp(),
        x.exp_m1() => x.exp_m1(),
        x.abs().ln() => x.abs().ln(),
        x.abs().ln_1p() => x.abs().ln_1p(),
        x.tanh() => x.tanh(),
        x.erfc() => 2.0 * normal_cdf(-SQRT_2 * x),
        x.sin() => x.sin(),
        x.cos() => x.cos(),
        x.sigmoid() => logistic(x),
        x.softplus() => x.exp().ln_1p(),
        x.max(0.3) => x.max(0.3),
        x.min(-x) => -x.abs(),
        x.clamp(0.0, R::from(1.0)) => x.clamp(0.0, 1.0),
        indicator(x.less(0.5)) => f64::from(x < 0.5),
        indicator(x.less_eq(0.5)) => f64::from(x <= 0.5),
        indicator(x.greater(0.5)) => f64::from(x > 0.5),
        indicator(x.greater_eq(0.5)) => f64::from(x >= 0.5),
        indicator(x.equals(0.5)) => f64::from(x == 0.5),
        indicator(x.sqrt().is_nan()) => f64::from(x < 0.0),
        exactly_one(x.less(0.3), x.greater(0.0)) => f64::from((x < 0.3) != (x > 0.0)),
    }
    let mask: bool = Real::less(1.0, 2.0);
    assert!(mask);
    Ok(())
}

fn custom() -> Result<()> {
    let (x, line) = (vector(&[-1.0, 2.0]), Custom::new(Line, [3.0, 4.0])?);
    close(&line.forward(&x)?, &[1.0, 10.0]);
    assert_eq!(line.options(), [("a", 3.0), ("b", 4.0)]);
    assert_eq!(line.name(), <Line as Formula<2>>::NAME);
    assert_eq!(line.to_string(), "Line(a=3, b=4)");
    assert_eq!(Line::backward(1.0, 2.0, [3.0, 4.0]), 6.0);
    // E[(3z + 4)²] = 25.
    near(line.gain()?, 0.2, 1e-6);
    shareable(&line);

    let overwritten = x.copy()?;
    line.clone().inplace(true).forward(&overwritten)?;
    close(&overwritten, &[1.0, 10.0]);

    let (tracked, straight) = (variable(x.clone()), Custom::new(StraightThrough, [])?);
    close(straight.forward(&tracked)?.sum_all()?.backward()?.get(&tracked).unwrap(), &[1.0, 1.0]);

    check_gradient(&line, &x)?;
    check_gradient(&|x: &Tensor| x.sqr(), &x)?;
    assert!(check_gradient(&straight, &x).is_err());
    Ok(())
}
