//! The two shapes of formula: over elements, and over rows.

use std::marker::PhantomData;

use super::real::Real;

/// The most results that a [`RowMap`] gives for each row.
pub const MAX_ROW_RESULTS: usize = 4;

/// An elementwise formula with `I` inputs, `O` outputs and `P` options.
pub trait Map<const I: usize, const O: usize, const P: usize>: 'static {
    /// Whether the last option is replaced, for each element, by a uniform draw from `[0, 1)`.
    const RANDOM: bool = false;
    /// Whether it gives its one input as it is, so that a driver needn't run it.
    const IS_IDENTITY: bool = false;
    /// The inputs that hold integers. The formula sees them as reals, which are exact up to 2²⁴ in f32.
    const INTEGER_INPUTS: &[usize] = &[];

    fn apply<R: Real>(inputs: [R; I], options: [R; P]) -> [R; O];
}

/// The output at `INDEX` of a [`Map`] with `O` outputs. The compiler drops the work that only the others need.
pub struct OneOutput<M, const O: usize, const INDEX: usize>(PhantomData<M>);

impl<M: Map<I, O, P>, const I: usize, const O: usize, const P: usize, const INDEX: usize> Map<I, 1, P>
    for OneOutput<M, O, INDEX>
{
    const RANDOM: bool = M::RANDOM;
    const INTEGER_INPUTS: &[usize] = M::INTEGER_INPUTS;

    #[inline(always)]
    fn apply<R: Real>(inputs: [R; I], options: [R; P]) -> [R; 1] {
        [M::apply(inputs, options)[INDEX]]
    }
}

/// A formula over whole rows of `I` inputs, with `P` options.
pub trait RowMap<const I: usize, const P: usize>: 'static {
    /// The inputs that hold integers. The formula sees them as reals, which are exact up to 2²⁴ in f32.
    const INTEGER_INPUTS: &[usize] = &[];
    /// Whether the last input is no operand, but each element's place in its row, which is exact up to 2²⁴ in f32.
    const HAS_COLUMN_INDEX: bool = false;

    fn apply<R: Real>(row: &mut impl Row<R, I>, options: [R; P]);
}

/// One row of a [`RowMap`]'s inputs. A method that takes a closure is one pass over the row.
///
/// Call them through [`pass!`], or the closures run without SIMD.
pub trait Row<R: Real, const I: usize> {
    /// The number of elements.
    fn length(&self) -> R;

    /// The largest term. NaN terms are passed over.
    fn max(&mut self, term: impl Fn([R; I]) -> R) -> R;

    fn sums<const K: usize>(&mut self, terms: impl Fn([R; I]) -> [R; K]) -> [R; K];

    /// Sums the terms, which then stand in for the first input. They may be parked in the first output.
    fn sum_and_keep(&mut self, term: impl Fn([R; I]) -> R) -> R;

    /// Writes `O` outputs, and adds `C` terms to the sums that run down each column. Call it at most once.
    fn write<const O: usize, const C: usize>(&mut self, values: impl Fn([R; I]) -> ([R; O], [R; C]));

    /// Writes the launch's `K` results for this row, at most [`MAX_ROW_RESULTS`]. Call it at most once.
    fn finish<const K: usize>(&mut self, results: [R; K]);
}

/// `pass!(row.max(|[x]| x))` makes that call with the closure inlined.
macro_rules! pass {
    ($row:ident.$method:ident(|$inputs:pat_param| $term:expr)) => {
        $row.$method(
            #[inline(always)]
            |$inputs| $term,
        )
    };
}
pub(crate) use pass;
