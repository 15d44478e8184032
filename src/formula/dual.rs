//! Forward-mode differentiation, for users' formulas and for higher derivatives.

use std::f64::consts::FRAC_2_SQRT_PI;

use super::real::{Decay, Primitive, Real, exponent_slope, mul_or_zero, operators, power_slope, scaled_normal_density};

/// A value and its derivative.
#[derive(Clone, Copy)]
pub struct Dual<R> {
    value: R,
    /// `None` for a constant: it folds away when inlined.
    slope: Option<R>,
}

impl<R: Real> Dual<R> {
    #[cfg_attr(optimised, inline(always))]
    pub fn variable(value: R) -> Self {
        Self { value, slope: Some(R::from(1.0)) }
    }

    /// One that varies at this rate.
    #[cfg_attr(optimised, inline(always))]
    pub fn moving(value: R, slope: R) -> Self {
        Self { value, slope: Some(slope) }
    }

    #[cfg_attr(optimised, inline(always))]
    pub fn constant(value: R) -> Self {
        Self { value, slope: None }
    }

    #[cfg_attr(optimised, inline(always))]
    pub fn constants<const N: usize>(values: [R; N]) -> [Self; N] {
        let mut duals = [Self::from(0.0); N];
        for i in 0..N {
            duals[i].value = values[i];
        }
        duals
    }

    #[cfg_attr(optimised, inline(always))]
    pub fn slope(self) -> R {
        self.slope.unwrap_or(R::from(0.0))
    }

    /// The chain rule: `f(self)`, given `f` and `f′` at this value.
    #[cfg_attr(optimised, inline(always))]
    fn chain(self, value: R, derivative: R) -> Self {
        Self { value, slope: self.scaled_slope(derivative) }
    }

    #[cfg_attr(optimised, inline(always))]
    fn scaled_slope(self, factor: R) -> Option<R> {
        Some(mul_or_zero(self.slope?, factor))
    }
}

#[cfg_attr(optimised, inline(always))]
fn sum<R: Real>(a: Option<R>, b: Option<R>) -> Option<R> {
    match (a, b) {
        (Some(a), Some(b)) => Some(a + b),
        (only, None) | (None, only) => only,
    }
}

impl<R: Real> From<f64> for Dual<R> {
    #[cfg_attr(optimised, inline(always))]
    fn from(value: f64) -> Self {
        Self::constant(R::from(value))
    }
}

impl<R: Real> std::ops::Neg for Dual<R> {
    type Output = Self;

    #[cfg_attr(optimised, inline(always))]
    fn neg(self) -> Self {
        self.chain(-self.value, R::from(-1.0))
    }
}

operators!([R: Real,] for Dual<R>: |a, b|
    Add::add => Self { value: a.value + b.value, slope: sum(a.slope, b.slope) },
    Sub::sub => Self { value: a.value - b.value, slope: sum(a.slope, (-b).slope) },
    Mul::mul => Self { value: a.value * b.value, slope: sum(a.scaled_slope(b.value), b.scaled_slope(a.value)) },
    Div::div => {
        let value = a.value / b.value;
        Self { value, slope: sum(a.slope, b.scaled_slope(-value)) }.chain(value, R::from(1.0) / b.value)
    },
);

impl<R: Real> Primitive for Dual<R> {
    const IS_F64: bool = R::IS_F64;

    #[cfg_attr(optimised, inline(always))]
    fn scaled_exp(self) -> Self {
        let value = self.value.scaled_exp();
        self.chain(value, value)
    }

    #[cfg_attr(optimised, inline(always))]
    fn scaled_normal_tail(self) -> Self {
        self.chain(self.value.scaled_normal_tail(), -scaled_normal_density(self.value))
    }

    #[cfg_attr(optimised, inline(always))]
    fn neg_abs(self) -> Self {
        self.chain(self.value.neg_abs(), R::select(self.value.less(0.0), 1.0, -1.0))
    }
}

macro_rules! derivatives {
    (|$x:ident| $($function:ident => $derivative:expr,)*) => {$(
        #[cfg_attr(optimised, inline(always))]
        fn $function(self) -> Self {
            let $x = self.value;
            self.chain($x.$function(), $derivative)
        }
    )*};
}

impl<R: Real> Real for Dual<R> {
    type Mask = R::Mask;

    derivatives!(|x|
        abs => R::select(x.less(0.0), -1.0, R::select(x.greater(0.0), 1.0, 0.0)),
        sqrt => R::from(0.5) / x.sqrt(),
        exp => x.exp(),
        exp_m1 => x.exp(),
        ln => R::from(1.0) / x,
        ln_1p => R::from(1.0) / (x + 1.0),
        tanh => Decay::of(x * 2.0).sigmoid_slope() * 4.0,
        erfc => Decay::of(x * x).multiply(R::from(-FRAC_2_SQRT_PI)),
        sin => x.cos(),
        cos => -x.sin(),
        sigmoid => Decay::of(x).sigmoid_slope(),
        softplus => x.sigmoid(),
    );

    #[cfg_attr(optimised, inline(always))]
    fn powf(self, exponent: impl Into<Self>) -> Self {
        let exponent = exponent.into();
        let (x, y) = (self.value, exponent.value);
        let value = x.powf(y);
        let mut by_exponent = None;
        if let Some(rate) = exponent.slope {
            // A negative base has no slope along the exponent, which matters only if that moves.
            let slope = exponent_slope(x, y, value);
            by_exponent = Some(R::select(rate.equals(0.0) & slope.is_nan(), 0.0, mul_or_zero(rate, slope)));
        }
        Self { value, slope: sum(self.scaled_slope(power_slope(x, y)), by_exponent) }
    }

    #[cfg_attr(optimised, inline(always))]
    fn less(self, other: impl Into<Self>) -> R::Mask {
        self.value.less(other.into().value)
    }

    #[cfg_attr(optimised, inline(always))]
    fn less_eq(self, other: impl Into<Self>) -> R::Mask {
        self.value.less_eq(other.into().value)
    }

    #[cfg_attr(optimised, inline(always))]
    fn equals(self, other: impl Into<Self>) -> R::Mask {
        self.value.equals(other.into().value)
    }

    #[cfg_attr(optimised, inline(always))]
    fn select(mask: R::Mask, yes: impl Into<Self>, no: impl Into<Self>) -> Self {
        let (yes, no) = (yes.into(), no.into());
        let varies = yes.slope.is_some() || no.slope.is_some();
        let slope = R::select(mask, yes.slope(), no.slope());
        Self { value: R::select(mask, yes.value, no.value), slope: varies.then_some(slope) }
    }

    #[cfg_attr(optimised, inline(always))]
    fn mul_add(self, factor: impl Into<Self>, addend: impl Into<Self>) -> Self {
        let (factor, addend) = (factor.into(), addend.into());
        Self { value: self.value.mul_add(factor.value, addend.value), slope: (self * factor + addend).slope }
    }
}
