//! The number type that formulas are written against.

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Sub};

/// What the built-in formulas need beyond [`Real`]. It can't be named outside the crate, which seals `Real`.
/// Its items are no part of the public API.
#[doc(hidden)]
pub trait Primitive: Copy {
    /// Whether this is double precision.
    const IS_F64: bool;
    /// A magnitude past which `x·e⁻ˣ` rounds to zero.
    const FAR: f64 = if Self::IS_F64 { 800.0 } else { 130.0 };
    /// The power of two that turns [`Primitive::scaled_exp`] into the exponential.
    const UNSCALE: f64 = if Self::IS_F64 { 1.0 } else { 1.0 / (1u128 << 64) as f64 };

    /// `eˣ / UNSCALE` for `x ≤ 0`. It keeps all its digits where `eˣ` would be subnormal.
    fn scaled_exp(self) -> Self;

    /// `Φ(−x) / UNSCALE`, where Φ is the normal distribution function, for `0 ≤ x ≤ √(2·FAR)`.
    fn scaled_normal_tail(self) -> Self;

    /// `-|x|`, differentiated at zero as it is on the right, like a formula that selects on `x < 0`.
    fn neg_abs(self) -> Self;
}

/// A real number in a [`Formula`](crate::Formula): a SIMD vector, an `f64`, a dual number or a line of GPU code.
///
/// Arithmetic takes another `Real` or an `f64` on the right, and `R::from(1.0)` makes a constant. There is no
/// `if`, because a vector's lanes may disagree: compare, then [`select`](Real::select).
///
/// The error bounds are those of single precision, in which f16 and bf16 are computed too.
pub trait Real:
    Primitive
    + From<f64>
    + Neg<Output = Self>
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Add<f64, Output = Self>
    + Sub<f64, Output = Self>
    + Mul<f64, Output = Self>
    + Div<f64, Output = Self>
{
    /// The result of a comparison. Combine with `&`, `|` and `!`.
    type Mask: Copy + BitAnd<Output = Self::Mask> + BitOr<Output = Self::Mask> + Not<Output = Self::Mask>;

    /// `self < other`. Like every comparison, it is false if either side is NaN.
    fn less(self, other: impl Into<Self>) -> Self::Mask;
    /// `self ≤ other`.
    fn less_eq(self, other: impl Into<Self>) -> Self::Mask;
    /// `self = other`.
    fn equals(self, other: impl Into<Self>) -> Self::Mask;
    /// `yes` where `mask` holds and `no` elsewhere. A NaN on the side not taken does no harm.
    fn select(mask: Self::Mask, yes: impl Into<Self>, no: impl Into<Self>) -> Self;

    /// `self·factor + addend`, rounded once.
    fn mul_add(self, factor: impl Into<Self>, addend: impl Into<Self>) -> Self;
    /// `|x|`, with slope 0 at 0.
    fn abs(self) -> Self;
    /// `√x`, correctly rounded.
    fn sqrt(self) -> Self;
    /// `eˣ`, within 1.5 ULP.
    fn exp(self) -> Self;
    /// `eˣ − 1`, within 2 ULP.
    fn exp_m1(self) -> Self;
    /// The natural logarithm, within 1.5 ULP.
    fn ln(self) -> Self;
    /// `ln(1 + x)`, within 1.5 ULP.
    fn ln_1p(self) -> Self;
    /// The hyperbolic tangent, within 3 ULP.
    fn tanh(self) -> Self;
    /// The complementary error function, within 6 ULP up to 1 and 2e-5 relative beyond.
    fn erfc(self) -> Self;
    /// The sine, within 2e-7 for `|x| ≤ 10⁵`. Beyond, it is within 10⁻⁶.
    fn sin(self) -> Self;
    /// The cosine, as accurate as [`sin`](Real::sin).
    fn cos(self) -> Self;
    /// `x` to the power `y`, with the special cases of C's `pow`. It is within `2 + |y|` ULP, and exact for a power of
    /// two and a whole exponent.
    fn powf(self, exponent: impl Into<Self>) -> Self;

    /// `1 / (1 + e⁻ˣ)`, within 3 ULP. Its gradient is accurate in both tails.
    #[inline(always)]
    fn sigmoid(self) -> Self {
        let decay = Decay::of(self);
        Self::select(self.less(0.0), decay.value(), 1.0) / decay.one_plus()
    }

    /// `ln(1 + eˣ)`, within 3 ULP, with no overflow.
    #[inline(always)]
    fn softplus(self) -> Self {
        self.max(0.0) + Decay::of(self).value().ln_1p()
    }

    /// `x²`.
    #[inline(always)]
    fn square(self) -> Self {
        self * self
    }

    /// `self > other`.
    #[inline(always)]
    fn greater(self, other: impl Into<Self>) -> Self::Mask {
        other.into().less(self)
    }

    /// `self ≥ other`.
    #[inline(always)]
    fn greater_eq(self, other: impl Into<Self>) -> Self::Mask {
        other.into().less_eq(self)
    }

    /// Whether this is NaN.
    #[inline(always)]
    fn is_nan(self) -> Self::Mask {
        !self.equals(self)
    }

    /// The larger of the two, and `self` at a tie or if either is NaN.
    #[inline(always)]
    fn max(self, other: impl Into<Self>) -> Self {
        let other = other.into();
        Self::select(self.less(other), other, self)
    }

    /// The smaller of the two, and `self` at a tie or if either is NaN.
    #[inline(always)]
    fn min(self, other: impl Into<Self>) -> Self {
        let other = other.into();
        Self::select(other.less(self), other, self)
    }

    /// `self` held within `low..=high`. NaN stays NaN.
    #[inline(always)]
    fn clamp(self, low: impl Into<Self>, high: impl Into<Self>) -> Self {
        self.max(low).min(high)
    }
}

/// `e^-|x|`: the one exponential that the sigmoid family needs, and one that can't overflow.
#[derive(Clone, Copy)]
pub struct Decay<R> {
    /// The value divided by [`Primitive::UNSCALE`].
    pub scaled: R,
}

impl<R: Real> Decay<R> {
    #[inline(always)]
    pub fn of(x: R) -> Self {
        Self { scaled: x.neg_abs().scaled_exp() }
    }

    #[inline(always)]
    pub fn value(self) -> R {
        self.scaled * R::UNSCALE
    }

    #[inline(always)]
    pub fn one_plus(self) -> R {
        self.scaled.mul_add(R::UNSCALE, 1.0)
    }

    /// `factor · e^-|x|`, accurate even where the exponential alone is subnormal.
    #[inline(always)]
    pub fn multiply(self, factor: R) -> R {
        (self.scaled * factor) * R::UNSCALE
    }

    /// `σ′(x)`. As `σ·(1 − σ)` it would lose every digit for large `x`.
    #[inline(always)]
    pub fn sigmoid_slope(self) -> R {
        self.value() / self.one_plus().square()
    }
}

/// `a · b`, and zero if either is zero, even when the other is infinite.
#[inline(always)]
pub fn mul_or_zero<R: Real>(a: R, b: R) -> R {
    let product = a * b;
    R::select(product.is_nan() & !a.is_nan() & !b.is_nan(), 0.0, product)
}

/// The slope of `xʸ` along `x`. As in PyTorch, it is 0 where `y` is.
#[inline(always)]
pub fn power_slope<R: Real>(x: R, y: R) -> R {
    R::select(y.equals(0.0), 0.0, y * x.powf(y - 1.0))
}

/// The slope of `power = xʸ` along `y`. As in PyTorch, it is 0 where `x` is and `y` isn't negative.
#[inline(always)]
pub fn exponent_slope<R: Real>(x: R, y: R, power: R) -> R {
    R::select(x.equals(0.0) & y.greater_eq(0.0), 0.0, mul_or_zero(power, x.ln()))
}

/// The standard normal density, divided by [`Primitive::UNSCALE`].
#[inline(always)]
pub fn scaled_normal_density<R: Real>(x: R) -> R {
    (x.square() * -0.5).scaled_exp() * std::f64::consts::TAU.sqrt().recip()
}

/// A polynomial, with the constant coefficient first. Horner's rule in `x²` over pairs of terms halves the chain of
/// dependent instructions, which is what limits the long formulas.
#[inline(always)]
pub fn polynomial<R: Real>(x: R, coefficients: &[f64]) -> R {
    let mut degree = (coefficients.len() - 1) / 2 * 2;
    let mut sum = match coefficients.get(degree + 1) {
        Some(&odd) => x.mul_add(odd, coefficients[degree]),
        None => R::from(coefficients[degree]),
    };
    while degree > 0 {
        degree -= 2;
        sum = sum.mul_add(x * x, x.mul_add(coefficients[degree + 1], coefficients[degree]));
    }
    sum
}

/// Implements binary operators, with anything that converts to the type on the right.
macro_rules! operators {
    ($generics:tt for $type:ty: |$a:ident, $b:ident| $($trait:ident::$method:ident => $body:expr,)*) => {
        $(operators!(@one $generics $type, $a, $b, $trait, $method, $body);)*
    };
    (@one [$($generics:tt)*] $type:ty, $a:ident, $b:ident, $trait:ident, $method:ident, $body:expr) => {
        impl<$($generics)* Rhs: Into<$type>> std::ops::$trait<Rhs> for $type {
            type Output = Self;

            #[cfg_attr(optimised, inline(always))]
            fn $method(self, other: Rhs) -> Self {
                let ($a, $b): (Self, Self) = (self, other.into());
                $body
            }
        }
    };
}
pub(crate) use operators;

impl Primitive for f64 {
    const IS_F64: bool = true;

    fn scaled_exp(self) -> Self {
        self.exp()
    }

    fn scaled_normal_tail(self) -> Self {
        0.5 * libm::erfc(self * std::f64::consts::FRAC_1_SQRT_2)
    }

    fn neg_abs(self) -> Self {
        -self.abs()
    }
}

macro_rules! from_std {
    ($($function:ident)*) => {$(
        #[inline(always)]
        fn $function(self) -> Self {
            f64::$function(self)
        }
    )*};
}

impl Real for f64 {
    type Mask = bool;

    from_std!(abs sqrt exp exp_m1 ln ln_1p tanh sin cos);

    fn erfc(self) -> Self {
        libm::erfc(self)
    }

    fn powf(self, exponent: impl Into<Self>) -> Self {
        f64::powf(self, exponent.into())
    }

    fn less(self, other: impl Into<Self>) -> bool {
        self < other.into()
    }

    fn less_eq(self, other: impl Into<Self>) -> bool {
        self <= other.into()
    }

    fn equals(self, other: impl Into<Self>) -> bool {
        self == other.into()
    }

    fn select(mask: bool, yes: impl Into<Self>, no: impl Into<Self>) -> Self {
        if mask { yes.into() } else { no.into() }
    }

    #[inline(always)]
    fn mul_add(self, factor: impl Into<Self>, addend: impl Into<Self>) -> Self {
        f64::mul_add(self, factor.into(), addend.into())
    }
}
