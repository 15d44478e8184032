//! A half type has only 65,536 values, so a long formula of one input is faster looked up than computed.

use super::simd::InstructionSet;
use super::vector::MAX_LANES;

pub const PATTERNS: usize = 1 << u16::BITS;

/// How many instructions a formula takes.
#[derive(Clone, Copy)]
pub enum FormulaLength {
    /// More than about 15.
    Long,
    /// More than about 25.
    VeryLong,
}

/// What a table can hold of a formula with no options.
#[derive(Clone, Copy)]
pub enum Tabulated {
    /// `f(x)`, where that is the whole formula.
    Values(FormulaLength),
    /// `f(x)`, where the formula is `f(x) · grad`.
    Slopes,
}

impl Tabulated {
    /// A lookup goes one lane at a time, so the widest vectors compute most formulas as fast.
    pub fn pays_on(self, instructions: InstructionSet) -> bool {
        matches!(self, Self::Values(FormulaLength::VeryLong)) || instructions.lanes() < MAX_LANES
    }
}

/// An entry for the bits of each input.
#[derive(Clone, Copy)]
pub enum Table {
    /// The bits of each result.
    Values(&'static [u16; PATTERNS]),
    /// In f32, so that the product is rounded to the half type once.
    Slopes(&'static [f32; PATTERNS]),
}
