//! The two shapes of kernel, and the table of compiled forms that a launch chooses from.

use super::cpu;
#[cfg(any(test, feature = "cuda", feature = "metal"))]
use super::gpu;
use super::real::Real;

/// The most inputs and outputs of one kernel, together.
pub const MAX_OPERANDS: usize = 8;
/// The most options of one kernel.
pub const MAX_OPTIONS: usize = 8;

/// An elementwise formula with `I` inputs, `O` outputs and `P` options.
pub trait Map<const I: usize, const O: usize, const P: usize>: 'static {
    /// Whether the last option is replaced, for each element, by a uniform draw from `[0, 1)`.
    const RANDOM: bool = false;

    fn apply<R: Real>(inputs: [R; I], options: [R; P]) -> [R; O];
}

/// A formula over whole rows of `I` inputs, with `P` options.
pub trait RowMap<const I: usize, const P: usize>: 'static {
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

    /// Writes `O` outputs, and adds `C` terms to the sums that run down each column.
    fn write<const O: usize, const C: usize>(&mut self, values: impl Fn([R; I]) -> ([R; O], [R; C]));

    /// Writes the launch's one result per row.
    fn finish(&mut self, result: R);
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

/// A formula, compiled for every back end.
pub struct Kernel {
    pub(super) by_rows: bool,
    pub(super) random: bool,
    pub(super) cpu: cpu::Loops,
    #[cfg(any(test, feature = "cuda", feature = "metal"))]
    pub(super) gpu: gpu::Tracer,
}

impl Kernel {
    pub const fn map<M: Map<I, O, P>, const I: usize, const O: usize, const P: usize>() -> Self {
        assert!(I + O < MAX_OPERANDS && P <= MAX_OPTIONS, "a formula takes at most 8 options");
        Self {
            by_rows: false,
            random: M::RANDOM,
            cpu: cpu::Loops::map::<M, I, O, P>(),
            #[cfg(any(test, feature = "cuda", feature = "metal"))]
            gpu: gpu::Tracer::map::<M, I, O, P>(),
        }
    }

    /// Like [`Kernel::map`], with one more loop that spares bf16 data its staging as f32.
    pub const fn hot_map<M: Map<I, O, P>, const I: usize, const O: usize, const P: usize>() -> Self {
        let mut kernel = Self::map::<M, I, O, P>();
        kernel.cpu = kernel.cpu.with_bf16::<M, I, O, P>();
        kernel
    }

    pub const fn rows<M: RowMap<I, P>, const I: usize, const P: usize>() -> Self {
        Self {
            by_rows: true,
            random: false,
            cpu: cpu::Loops::rows::<M, I, P>(),
            #[cfg(any(test, feature = "cuda", feature = "metal"))]
            gpu: gpu::Tracer::rows::<M, I, P>(),
        }
    }
}
