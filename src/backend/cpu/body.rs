//! The choice among an elementwise formula's loops.

use candle_core::DType;

use super::loops::{Loop, Loops, Span, Table};
use super::simd::InstructionSet;
use super::stage::Compute;
use super::table;
use crate::tensor::is_half;

/// A loop, and what its spans must hold.
#[derive(Clone, Copy)]
pub struct Body<T> {
    pub run: Loop<T>,
    /// What it reads and writes.
    pub dtype: DType,
    table: Option<&'static Table>,
}

impl<T: Compute> Body<T> {
    pub fn plain(run: Loop<T>) -> Self {
        Self { run, dtype: T::DTYPE, table: None }
    }

    /// A [`Compute::span`] for this loop.
    pub fn span(&self, options: &[f64], operand_count: usize, instructions: InstructionSet) -> Span<T> {
        Span { dtype: self.dtype, table: self.table, ..T::span(options, operand_count, instructions) }
    }
}

impl Body<f32> {
    /// The one that takes operands of `dtype` as they lie, if there is one.
    pub fn direct(loops: &Loops, dtype: DType, instructions: InstructionSet) -> Option<Self> {
        if dtype == DType::F32 {
            return Some(Self::plain(loops.in_f32));
        }
        let run = loops.halves.filter(|_| is_half(dtype))?;
        if loops.is_tabulated {
            // SAFETY: only a formula of one input and no options is tabulated.
            let table = unsafe { table::of(run, dtype, instructions) };
            return Some(Self { run: table::look_up, dtype, table: Some(table) });
        }
        Some(Self { run, dtype, table: None })
    }
}
