//! The choice among an elementwise formula's loops.

use candle_core::DType;

use super::loops::{Loop, Loops, Span};
use super::simd::InstructionSet;
use super::stage::Compute;
use super::table::Table;
use super::table_loops::{look_up, table_of};
use crate::tensor::is_half;

/// A loop, and what its spans must hold.
#[derive(Clone, Copy)]
pub struct Body<T> {
    pub run: Loop<T>,
    /// What it reads and writes.
    pub dtype: DType,
    table: Option<Table>,
}

impl<T: Compute> Body<T> {
    pub fn plain(run: Loop<T>) -> Self {
        Self { run, dtype: T::DTYPE, table: None }
    }

    /// A [`Compute::span`] for this loop.
    #[inline(always)]
    pub fn span(&self, options: &[f64], operand_count: usize, instructions: InstructionSet) -> Span<T> {
        let mut span = T::span(options, operand_count, instructions);
        span.dtypes.fill(self.dtype);
        span.table = self.table;
        span
    }
}

impl Body<f32> {
    /// The one that takes operands of `dtype` as they lie, if there is one.
    #[inline]
    pub fn direct(loops: &Loops, dtype: DType, instructions: InstructionSet) -> Option<Self> {
        if dtype == DType::F32 {
            return Some(Self::plain(loops.in_f32));
        }
        if !is_half(dtype) {
            return None;
        }
        if let Some(tabulated) = loops.tabulated.filter(|tabulated| tabulated.pays_on(instructions)) {
            // SAFETY: `Kernel` tabulates only a formula that has the right inputs.
            let table = unsafe { table_of(loops, tabulated, dtype, instructions) };
            return Some(Self { run: look_up, dtype, table: Some(table) });
        }
        let run = loops.halves.filter(|_| instructions.is_simd())?;
        Some(Self { run, dtype, table: None })
    }
}
