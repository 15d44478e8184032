//! The leaky ReLU, which several activations are made of.

use super::real::Real;

/// `value` where `x > 0`, and `slope · value` elsewhere.
#[inline(always)]
pub fn leak<R: Real>(x: R, value: R, slope: R) -> R {
    // The product is NaN without a NaN factor only for 0 · ∞, whose limit here is zero.
    let dead = value.equals(0.0) | slope.equals(0.0);
    R::select(x.less_eq(0.0), R::select(dead, 0.0, value * slope), value)
}

/// `leak(x, x, slope)` in fewer instructions: zero passes through as it is.
#[inline(always)]
pub fn leaky<R: Real>(x: R, slope: R) -> R {
    R::select(x.less(0.0), R::select(slope.equals(0.0), 0.0, x * slope), x)
}
