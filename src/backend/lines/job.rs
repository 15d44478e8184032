//! One run of a line kernel, as a driver sees it.

use candle_core::DType;

use crate::backend::geometry::{Geometry, Operand, Slot};

/// A GPU's sort merges this many runs in each pass.
pub const MERGED_RUNS: usize = 16;

/// What is done at each position, between a *value* there and the element of the *table* that the id there names.
/// An id that names none reads 0 and writes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// The value becomes the element.
    Read,
    /// The value is added to the element, from the first position on.
    Add,
    /// The element becomes the value, from the first position on.
    Replace,
    /// The value becomes the element, which becomes 0, from the last position on. It is the transpose of `Replace`.
    Take,
}

/// The table's own extent along the dimension. In the geometry its stride there is 0.
#[derive(Clone, Copy)]
pub struct Table {
    pub slot: Slot,
    pub size: usize,
    pub stride: usize,
    /// An id that names nothing, though it may be in range.
    pub ignored: usize,
}

/// Sorts the positions of each run by their keys. NaN is the largest, and a tie keeps its order.
#[derive(Clone, Copy)]
pub struct SortPass {
    pub is_descending: bool,
    /// The length of a run.
    pub run: usize,
    /// The length of the runs that an earlier pass has sorted, or 1.
    #[cfg_attr(not(feature = "gpu"), expect(dead_code, reason = "the CPU sorts in one pass"))]
    pub sorted_run: usize,
    /// How many positions of each line are written.
    pub kept: usize,
}

#[derive(Clone, Copy)]
pub enum Walk {
    /// The operands are the ids, the values and the table.
    Indexed(Access, Table),
    /// A copy in reverse order, of any dtype. The operands are the elements and the copy.
    Reverse,
    /// Running sums. The operands are the terms and the sums.
    Scan { is_reversed: bool },
    /// The operands are the keys, an earlier pass's order if there was one, and the new order, in u32.
    Sort(SortPass),
}

/// Each row of the geometry is a line.
pub struct LineJob {
    pub name: &'static str,
    pub walk: Walk,
    pub geometry: Geometry,
}

impl LineJob {
    /// The offset of the furthest element.
    pub fn last_offset(&self, operand: &Operand) -> usize {
        let last = self.geometry.last_offset(operand);
        match self.walk {
            Walk::Indexed(_, table) if operand.slot == table.slot => last + (table.size - 1) * table.stride,
            Walk::Sort(pass) if matches!(operand.slot, Slot::Written(_)) => {
                last - (self.geometry.columns() - pass.kept) * operand.column_stride()
            }
            _ => last,
        }
    }

    /// Whether to take neighbouring lines together, because they are neighbours in the output, or are short.
    pub fn runs_across(&self) -> bool {
        const SHORTEST_LINE: usize = 8;
        let output = self.geometry.operands.iter().find(|operand| operand.slot == Slot::Written(0));
        let output = output.expect("something is written");
        let along = match self.walk {
            Walk::Indexed(_, table) if output.slot == table.slot => table.stride,
            _ => output.column_stride(),
        };
        self.geometry.rows_per_plane() > 1 && (output.row_stride() < along || self.geometry.columns() < SHORTEST_LINE)
    }

    /// That of the values, the terms or the keys.
    pub fn dtype(&self) -> DType {
        self.geometry.operands[usize::from(matches!(self.walk, Walk::Indexed(..)))].dtype
    }
}
