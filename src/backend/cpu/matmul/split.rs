//! Cuts a product into tasks, so that no result depends on the number of threads.

use std::ops::Range;

/// Below this many multiplications, one thread is faster.
pub const PARALLEL_FROM: usize = 1 << 18;
/// `gemm` sums in another order for an output of fewer elements.
const SMALLEST_BLOCK: usize = 257;
/// Cuts fall on whole vectors.
const ALIGNMENT: usize = 16;

/// This many elements of `b` stay in the second-level cache.
pub const CACHED_BLOCK: usize = 1 << 16;
/// Where all of `b` does, a tall output is cut into many blocks, so that a thread that falls behind can be helped.
const ROWS_IN_A_TASK: usize = 256;

const FEWEST_TERMS_IN_A_SEGMENT: usize = 1024;
const MOST_SEGMENTS: usize = 8;
/// The elements of all segments' outputs together.
const MOST_PARTIAL_SUMS: usize = 1 << 18;

pub struct Split {
    rows: usize,
    columns: usize,
    depth: usize,
    /// Long sums into a small output, as in a weight's gradient, are cut too, or each thread would read a whole
    /// operand. This changes their order, so it depends on the shape alone.
    pub segments: usize,
    /// How many blocks the output is cut into, along its longer side.
    blocks: usize,
    pub is_parallel: bool,
}

pub struct Part {
    pub segment: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub depths: Range<usize>,
}

impl Split {
    /// The output must not be empty.
    pub fn new(rows: usize, columns: usize, depth: usize, threads: usize) -> Self {
        let affordable = (depth / FEWEST_TERMS_IN_A_SEGMENT).min(MOST_PARTIAL_SUMS / (rows * columns));
        let segments = 1 << affordable.clamp(1, MOST_SEGMENTS).ilog2();
        Self::in_segments(segments, rows, columns, depth, threads)
    }

    /// That of each of `count` products. They are shared out whole, unless they are too few for that to be even.
    pub fn of_stack(count: usize, rows: usize, columns: usize, depth: usize, threads: usize) -> Self {
        let is_even = count.is_multiple_of(threads) || count >= 4 * threads;
        let each = Self::in_segments(1, rows, columns, depth, if is_even { 1 } else { threads });
        Self { is_parallel: (count * rows * columns).saturating_mul(depth) >= PARALLEL_FROM, ..each }
    }

    fn in_segments(segments: usize, rows: usize, columns: usize, depth: usize, threads: usize) -> Self {
        let is_parallel = (rows * columns).saturating_mul(depth) >= PARALLEL_FROM;
        let is_tall = rows >= columns && depth.saturating_mul(columns) <= CACHED_BLOCK;
        let per_thread = if is_tall { (rows / threads / ROWS_IN_A_TASK).max(1) } else { 1 };
        let wanted = if is_parallel { (threads * per_thread).div_ceil(segments) } else { 1 };
        let thinnest = SMALLEST_BLOCK.div_ceil(rows.min(columns)).next_multiple_of(ALIGNMENT);
        let blocks = (rows.max(columns) / thinnest).clamp(1, wanted);
        Self { rows, columns, depth, segments, blocks, is_parallel }
    }

    pub fn tasks(&self) -> usize {
        self.segments * self.blocks
    }

    pub fn part(&self, task: usize) -> Part {
        let segment = task / self.blocks;
        let depths = share(self.depth, segment, self.segments);
        let block = share(self.rows.max(self.columns), task % self.blocks, self.blocks);
        if self.rows >= self.columns {
            Part { segment, rows: block, columns: 0..self.columns, depths }
        } else {
            Part { segment, rows: 0..self.rows, columns: block, depths }
        }
    }
}

/// `0..length` in nearly equal pieces of about `size`, which is at least 16. None is so thin that `gemm` would take it
/// for a vector, unless the whole is.
pub fn shares(length: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    let count = (length / ALIGNMENT).div_ceil(size / ALIGNMENT).max(1);
    (0..count).map(move |index| share(length, index, count))
}

/// One of `count` nearly equal pieces of `0..length`.
fn share(length: usize, index: usize, count: usize) -> Range<usize> {
    let edge = |index: usize| if index == count { length } else { length / ALIGNMENT * index / count * ALIGNMENT };
    edge(index)..edge(index + 1)
}
