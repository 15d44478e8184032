//! Elementwise functions of one number, and their derivatives.

use std::marker::PhantomData;

use super::dual::Dual;
use super::map::Map;
use super::real::{Real, mul_or_zero};

/// An elementwise function with `N` options (at most 12), written once for every device and dtype.
///
/// Give it to [`Custom::new`](crate::Custom::new) to get a module. Mark the methods, and any function that they
/// call, `#[inline(always)]`: otherwise they are right but slow.
pub trait Formula<const N: usize = 0>: 'static {
    /// The name in printouts and errors.
    const NAME: &'static str;
    /// The names of the options.
    const OPTIONS: [&'static str; N];
    /// Whether the slope is constant between kinks, so that no higher derivative needs a kernel.
    #[doc(hidden)]
    const IS_PIECEWISE_LINEAR: bool = false;

    /// The function itself.
    fn value<R: Real>(x: R, options: [R; N]) -> R;

    /// `grad` times the slope at `x`. By default it differentiates [`value`](Formula::value) with dual numbers.
    #[inline(always)]
    fn backward<R: Real>(x: R, grad: R, options: [R; N]) -> R {
        mul_or_zero(grad, Self::value(Dual::variable(x), Dual::constants(options)).slope())
    }
}

/// The `ORDER`th derivative of `F`, times the gradients that flow into it.
pub struct Derivative<F, const ORDER: usize, const RANDOM: bool>(PhantomData<F>);

impl<F: Formula<N>, const N: usize, const RANDOM: bool> Map<1, 1, N> for Derivative<F, 0, RANDOM> {
    const RANDOM: bool = RANDOM;

    #[inline(always)]
    fn apply<R: Real>([x]: [R; 1], options: [R; N]) -> [R; 1] {
        [F::value(x, options)]
    }
}

impl<F: Formula<N>, const N: usize, const RANDOM: bool> Map<2, 1, N> for Derivative<F, 1, RANDOM> {
    const RANDOM: bool = RANDOM;

    #[inline(always)]
    fn apply<R: Real>([x, grad]: [R; 2], options: [R; N]) -> [R; 1] {
        [R::select(x.is_nan(), x, F::backward(x, grad, options))]
    }
}

impl<F: Formula<N>, const N: usize, const RANDOM: bool> Map<3, 1, N> for Derivative<F, 2, RANDOM> {
    const RANDOM: bool = RANDOM;

    #[inline(always)]
    fn apply<R: Real>([x, grad, outer]: [R; 3], options: [R; N]) -> [R; 1] {
        let curvature = F::backward(Dual::variable(x), Dual::from(1.0), Dual::constants(options)).slope();
        [R::select(x.is_nan(), x, mul_or_zero(mul_or_zero(curvature, grad), outer))]
    }
}

impl<F: Formula<N>, const N: usize, const RANDOM: bool> Map<4, 1, N> for Derivative<F, 3, RANDOM> {
    const RANDOM: bool = RANDOM;

    #[inline(always)]
    fn apply<R: Real>([x, first, second, third]: [R; 4], options: [R; N]) -> [R; 1] {
        let twice_varying = Dual::variable(Dual::variable(x));
        let slope = F::backward(twice_varying, Dual::from(1.0), Dual::constants(Dual::constants(options)));
        let factor = mul_or_zero(mul_or_zero(first, second), third);
        [R::select(x.is_nan(), x, mul_or_zero(slope.slope().slope(), factor))]
    }
}
