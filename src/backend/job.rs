//! One run of a kernel, as a driver sees it.

use candle_core::DType;

use super::geometry::Geometry;
use super::signature::MAX_OPTIONS;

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
