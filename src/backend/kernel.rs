//! The compiled forms of a formula, which a launch chooses from.

use candle_core::{Result, Tensor};

use super::cpu;
#[cfg(feature = "gpu")]
use super::gpu::trace::Tracer;
use super::signature::{MAX_OPERANDS, MAX_OPTIONS, Signature};
use crate::formula::{Map, RowMap};
use crate::tensor::{Backend, Fresh};

/// A formula, compiled for every back end.
pub struct Kernel {
    pub(super) signature: fn() -> Signature,
    pub(super) cpu: cpu::Loops,
    #[cfg(feature = "gpu")]
    pub(super) gpu: Tracer,
}

impl Kernel {
    pub const fn map<M: Map<I, O, P>, const I: usize, const O: usize, const P: usize>() -> Self {
        assert!(I + O + M::RANDOM as usize <= MAX_OPERANDS, "a formula takes at most 16 operands");
        assert!(P <= MAX_OPTIONS, "a formula takes at most 12 options");
        Self {
            signature: Signature::of_map::<M, I, O, P>,
            cpu: cpu::Loops::map::<M, I, O, P>(),
            #[cfg(feature = "gpu")]
            gpu: Tracer::map::<M, I, O, P>(),
        }
    }

    /// Like [`Kernel::map`], with one more loop that spares f16 and bf16 data their staging as f32.
    pub const fn map_with_halves<M: Map<I, O, P>, const I: usize, const O: usize, const P: usize>() -> Self {
        let mut kernel = Self::map::<M, I, O, P>();
        kernel.cpu = kernel.cpu.with_halves::<M, I, O, P>();
        kernel
    }

    /// Like [`Kernel::map`], with one more loop for contiguous operands that are each f16, bf16 or f32. Staging would read
    /// them in turn, which is half as fast as reading them side by side.
    pub const fn map_with_mixed_dtypes<M: Map<I, O, P>, const I: usize, const O: usize, const P: usize>() -> Self {
        let mut kernel = Self::map::<M, I, O, P>();
        kernel.cpu = kernel.cpu.with_mixed::<M, I, O, P>();
        kernel
    }

    /// Like [`Kernel::map_with_halves`], but the CPU looks f16 and bf16 results up where that is faster.
    pub const fn tabulated_values<M: Map<1, 1, 0>>(length: cpu::FormulaLength) -> Self {
        let mut kernel = Self::map_with_halves::<M, 1, 1, 0>();
        kernel.cpu.tabulated = Some(cpu::Tabulated::Values(length));
        kernel
    }

    /// The same for a formula whose last step multiplies its second input by a long function of its first.
    pub const fn tabulated_slopes<M: Map<2, 1, 0>>() -> Self {
        let mut kernel = Self::map_with_halves::<M, 2, 1, 0>();
        kernel.cpu.tabulated = Some(cpu::Tabulated::Slopes);
        kernel
    }

    pub const fn rows<M: RowMap<I, P>, const I: usize, const P: usize>() -> Self {
        assert!(P <= MAX_OPTIONS, "a formula takes at most 12 options");
        Self {
            signature: Signature::of_rows::<M, I, P>,
            cpu: cpu::Loops::rows::<M, I, P>(),
            #[cfg(feature = "gpu")]
            gpu: Tracer::rows::<M, I, P>(),
        }
    }

    /// Like [`Kernel::rows`], with one more loop that takes short rows side by side. The formula has no column sums.
    pub const fn rows_often_short<M: RowMap<I, P>, const I: usize, const P: usize>() -> Self {
        let mut kernel = Self::rows::<M, I, P>();
        kernel.cpu = kernel.cpu.with_short_rows::<M, I, P>();
        kernel
    }

    /// The contiguous output for `inputs`, without the cost of a launch, if they suit [`cpu::map_contiguous`].
    #[inline]
    pub fn map_contiguous(&self, name: &str, options: &[f64], inputs: &[&Tensor]) -> Result<Option<Fresh>> {
        if Backend::of(inputs[0].device()).is_gpu() || !(self.signature)().is_plain_map(inputs.len(), options.len()) {
            return Ok(None);
        }
        // SAFETY: the formula has these inputs and options.
        unsafe { cpu::map_contiguous(name, &self.cpu, options, inputs) }
    }
}
