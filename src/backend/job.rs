//! One run of a kernel, as a driver sees it.

use candle_core::DType;

use super::geometry::{Geometry, Role};
use super::signature::MAX_OPTIONS;
use crate::tensor::{count, is_half};

/// What a driver needs to know, apart from the buffers.
pub struct Job {
    pub name: &'static str,
    pub by_rows: bool,
    pub random: bool,
    /// The passes that sum along a row.
    pub sum_passes: usize,
    pub geometry: Geometry,
    pub options: [f64; MAX_OPTIONS],
    pub noise_key: u64,
    /// How many rows add into one row of column sums.
    pub rows_per_group: usize,
}

impl Job {
    /// Adds the job to the tally. `additions_in_a_row` is the driver's longest run of them in the sum of one row.
    pub fn count_launch(&self, additions_in_a_row: usize) {
        count(|tally| {
            let written = || self.geometry.operands.iter().filter(|operand| operand.role != Role::Input);
            tally.launches += 1;
            tally.half_roundings += usize::from(written().any(|operand| is_half(operand.dtype)));
            tally.additions += self.sum_passes * additions_in_a_row;
            if written().any(|operand| operand.role == Role::ColumnSums) {
                tally.additions += self.rows_per_group.min(self.geometry.rows());
            }
        });
    }

    /// Whether to compute in f64.
    pub fn computes_in_f64(&self) -> bool {
        self.geometry.operands.iter().any(|operand| operand.dtype == DType::F64)
    }
}
