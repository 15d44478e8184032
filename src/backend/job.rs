//! One run of a kernel, as a driver sees it.

use candle_core::DType;

use super::geometry::Geometry;

/// The most inputs and outputs of one kernel, together.
pub const MAX_OPERANDS: usize = 8;
/// The most options of one kernel.
pub const MAX_OPTIONS: usize = 8;

/// What a driver needs to know, apart from the buffers.
pub struct Job {
    pub name: &'static str,
    pub by_rows: bool,
    pub random: bool,
    pub geometry: Geometry,
    pub options: [f64; MAX_OPTIONS],
    pub noise_key: u64,
    /// How many rows add into one row of column sums.
    pub rows_per_group: usize,
}

impl Job {
    /// Whether to compute in f64.
    pub fn computes_in_f64(&self) -> bool {
        self.geometry.operands.iter().any(|operand| operand.dtype == DType::F64)
    }
}
