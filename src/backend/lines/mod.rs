//! Kernels that walk along one dimension: indexed reads and sums, reversals, scans and sorts.
//!
//! A *line* is the elements that differ only in their *position* along that dimension. `job` describes a call, `launch`
//! runs one, and `indexed` and `ordered` are the calls that ops make.

pub mod indexed;
pub mod job;
mod launch;
pub mod ordered;
