//! One run of a kernel, as a driver sees it.

use std::ops::Range;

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
    pub rng_key: u64,
    pub groups: RowGroups,
}

/// Which rows add into one row of column sums. They come in runs of equal length, and no group crosses a run's end.
#[derive(Clone, Copy)]
pub struct RowGroups {
    pub rows_per_group: usize,
    pub rows_per_run: usize,
}

impl RowGroups {
    pub const SINGLE_ROWS: Self = Self { rows_per_group: 1, rows_per_run: 1 };

    pub fn per_run(self) -> usize {
        self.rows_per_run.div_ceil(self.rows_per_group)
    }

    pub fn count(self, rows: usize) -> usize {
        rows / self.rows_per_run * self.per_run()
    }

    pub fn rows_of(self, group: usize) -> Range<usize> {
        let run_start = group / self.per_run() * self.rows_per_run;
        let start = group % self.per_run() * self.rows_per_group;
        run_start + start..run_start + self.rows_per_run.min(start + self.rows_per_group)
    }
}

impl Job {
    pub fn computes_in_f64(&self) -> bool {
        self.geometry.operands.iter().any(|operand| operand.dtype == DType::F64)
    }
}
