//! One run of the kernel that reads a quantised matrix, as a driver sees it.

use candle_core::DType;

use super::format::Encoding;
use crate::backend::job::Buffer;

/// On a GPU, this many threads share the sum of one row.
#[cfg(feature = "gpu")]
pub const THREADS_IN_A_ROW: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Work {
    /// The values of the rows from `first_row` on.
    Unpack,
    /// The values of the rows that some ids name, with zeros for an id that is out of range.
    Lookup,
    /// Each row's dot product with a vector, plus any bias. The rows are a multiple of the smallest group long.
    Dot,
}

/// Whoever makes one vouches that the buffers fit the encoding and the work.
pub struct QuantizedJob {
    pub name: &'static str,
    pub encoding: Encoding,
    pub work: Work,
    pub first_row: usize,
    /// How many rows the output has values for.
    pub rows: usize,
    /// The matrix's, in the order of [`Encoding::kernel_parts`].
    pub parts: Vec<Buffer>,
    /// The ids, or the vector and any bias. Their slots follow those of the parts.
    pub operands: Vec<Buffer>,
    pub written: DType,
}
