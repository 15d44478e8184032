//! Elementwise functions of several numbers, and their partial derivatives.

use std::marker::PhantomData;

use super::dual::Dual;
use super::map::Map;
use super::real::{Real, mul_or_zero};

/// The most options of an [`Elementwise`].
pub const MAX_FORMULA_OPTIONS: usize = 8;
/// The options of a [`HigherPartial`]: the formula's, and then the input that each derivative is taken by.
pub const HIGHER_OPTIONS: usize = MAX_FORMULA_OPTIONS + 3;

/// A function of `I` tensors (at most 3), element by element, with `N` options (at most 8). It is written once for every
/// device and dtype, and [`functional::fuse`](crate::functional::fuse) runs it as one kernel.
///
/// Mark the methods, and any function that they call, `#[inline(always)]`: otherwise they are right but slow.
pub trait Elementwise<const I: usize, const N: usize = 0>: 'static {
    /// The name in errors.
    const NAME: &'static str;
    /// For each input, the inputs that its gradient reads. Only those are saved.
    #[doc(hidden)]
    const READS: [[bool; I]; I] = [[true; I]; I];
    /// The inputs that are masks of integers. They come last.
    #[doc(hidden)]
    const MASKS: &[usize] = &[];
    /// Whether the slopes are constant between kinks, so that no higher derivative needs a kernel.
    #[doc(hidden)]
    const IS_PIECEWISE_LINEAR: bool = false;

    /// The function itself.
    fn value<R: Real>(inputs: [R; I], options: [R; N]) -> R;

    /// `grad` times the slope along the input numbered `by`. By default it differentiates [`value`](Self::value) with
    /// dual numbers.
    #[inline(always)]
    fn backward<R: Real>(by: usize, inputs: [R; I], grad: R, options: [R; N]) -> R {
        let mut duals = Dual::constants(inputs);
        duals[by] = Dual::variable(inputs[by]);
        mul_or_zero(grad, Self::value(duals, Dual::constants(options)).slope())
    }
}

/// `F` as a map.
pub struct Value<F>(PhantomData<F>);

impl<F: Elementwise<I, N>, const I: usize, const N: usize> Map<I, 1, N> for Value<F> {
    const INTEGER_INPUTS: &[usize] = F::MASKS;

    #[inline(always)]
    fn apply<R: Real>(inputs: [R; I], options: [R; N]) -> [R; 1] {
        [F::value(inputs, options)]
    }
}

/// From the `I` inputs of `F`, and then a gradient, to the gradient of the input `BY`.
pub struct Partial<F, const I: usize, const BY: usize>(PhantomData<F>);

impl<F: Elementwise<I, N>, const I: usize, const BY: usize, const J: usize, const N: usize> Map<J, 1, N>
    for Partial<F, I, BY>
{
    const INTEGER_INPUTS: &[usize] = F::MASKS;

    #[inline(always)]
    fn apply<R: Real>(operands: [R; J], options: [R; N]) -> [R; 1] {
        [F::backward(BY, first(operands), operands[I], options)]
    }
}

/// From the `I` inputs of `F`, and then two or three gradients, to those times a derivative of that order. The options
/// say by which inputs it is taken, so one kernel serves them all.
pub struct HigherPartial<F, const I: usize, const N: usize>(PhantomData<F>);

impl<F: Elementwise<I, N>, const I: usize, const N: usize, const J: usize> Map<J, 1, HIGHER_OPTIONS>
    for HigherPartial<F, I, N>
{
    const INTEGER_INPUTS: &[usize] = F::MASKS;

    #[inline(always)]
    fn apply<R: Real>(operands: [R; J], options: [R; HIGHER_OPTIONS]) -> [R; 1] {
        let [.., by_first, by_second, by_third] = options;
        let inputs = moving::<R, I>(first(operands), by_second);
        let options = Dual::constants::<N>(first(options));
        let by_first = Dual::constant(by_first);
        let mut product = if J == I + 2 {
            slope::<F, _, I, N>(by_first, inputs, options).slope()
        } else {
            let inputs = moving(inputs, Dual::constant(by_third));
            slope::<F, _, I, N>(Dual::constant(by_first), inputs, Dual::constants(options)).slope().slope()
        };
        for factor in I..J {
            product = mul_or_zero(product, operands[factor]);
        }
        [product]
    }
}

#[inline(always)]
fn first<R: Real, const N: usize, const ALL: usize>(all: [R; ALL]) -> [R; N] {
    let mut first = [R::from(0.0); N];
    first.copy_from_slice(&all[..N]);
    first
}

/// The inputs, of which only the one numbered `by` moves.
#[inline(always)]
fn moving<R: Real, const I: usize>(inputs: [R; I], by: R) -> [Dual<R>; I] {
    let mut duals = Dual::constants(inputs);
    for i in 0..I {
        duals[i] = Dual::moving(inputs[i], R::select(by.equals(i as f64), 1.0, 0.0));
    }
    duals
}

#[inline(always)]
fn slope<F: Elementwise<I, N>, R: Real, const I: usize, const N: usize>(by: R, inputs: [R; I], options: [R; N]) -> R {
    let mut slope = R::from(0.0);
    for i in 0..I {
        slope = R::select(by.equals(i as f64), F::backward(i, inputs, R::from(1.0), options), slope);
    }
    slope
}
