//! Products of bf16 whose neighbouring terms are packed as [`Pairs`].

use candle_core::DType;

use super::product;
use crate::backend::cpu::microkernel::{Product, Start, Steps};
use crate::backend::cpu::pairs::Pairs;
use crate::backend::cpu::simd::InstructionSet;
use crate::backend::cpu::stage::{PADDING, Scratch, Tile};
use crate::backend::cpu::transpose::Transposition;

/// With fewer rows, packing the right side takes longer than widening it.
const FEWEST_ROWS: usize = 4;

/// One thread's room for packed operands.
pub struct Paired {
    pairs: Pairs,
    instructions: InstructionSet,
    left: Scratch<f32>,
    strip: Scratch<f32>,
    untransposed_strip: Scratch<f32>,
}

impl Paired {
    /// `None` unless pairs are the faster way to multiply `a` by a matrix of `b_dtype`.
    pub fn for_product(a: Tile, b_dtype: DType, instructions: InstructionSet) -> Option<Self> {
        let suits = [a.dtype, b_dtype] == [DType::BF16; 2] && a.rows >= FEWEST_ROWS && a.columns > 0;
        Pairs::if_faster(instructions).filter(|_| suits).map(|pairs| Self {
            pairs,
            instructions,
            left: Scratch::new(),
            strip: Scratch::new(),
            untransposed_strip: Scratch::new(),
        })
    }

    /// `sums = a · b + start`, where `sums` is contiguous.
    ///
    /// # Safety
    /// The tiles and the bias must be readable, and no other thread may have the sums.
    pub unsafe fn multiply(&mut self, a: Tile, b: Tile, start: product::Start<f32>, sums: *mut f32) {
        let pairs = a.columns.div_ceil(2);
        let left = self.left.values((a.rows + PADDING) * (pairs + PADDING));
        // SAFETY: passed on to the caller. Each piece of scratch is large enough for what is packed into it.
        unsafe {
            let (row_stride, pair_stride) = if a.row_stride == 1 {
                pack_pair_by_pair(a, left, a.rows + PADDING);
                (1, a.rows + PADDING)
            } else {
                pack_row_by_row(a, left, pairs + PADDING);
                (pairs + PADDING, 1)
            };
            let left = left.as_ptr();
            let start = match start {
                product::Start::Zero => Start::Zero,
                product::Start::Bias(bias) => Start::Bias(std::slice::from_raw_parts(bias, b.columns)),
                product::Start::Output => Start::Output,
            };
            let width = self.instructions.strip_width();
            for first in (0..b.columns).step_by(width) {
                let columns = first..b.columns.min(first + width);
                self.pairs.run(&Product {
                    left,
                    rows: Steps { count: a.rows, stride: row_stride },
                    terms: Steps { count: pairs, stride: pair_stride },
                    strip: self.pack_strip(b.with_columns(columns.clone()).transposed()),
                    strip_stride: columns.len(),
                    columns: columns.len(),
                    start: start.of_columns(columns),
                    output: sums.add(first),
                    output_rows: Steps { count: a.rows, stride: b.columns },
                });
            }
        }
    }

    /// Packs `tile` pair by pair with no gaps. A whole strip can be read from where any pair starts.
    unsafe fn pack_strip(&mut self, tile: Tile) -> *const f32 {
        let pairs = tile.columns.div_ceil(2);
        let strip = self.strip.values(pairs * tile.rows + self.instructions.strip_width());
        // SAFETY: passed on to the caller, and both pieces of scratch are the tile's size.
        unsafe {
            if tile.row_stride == 1 {
                pack_pair_by_pair(tile, strip, tile.rows);
            } else {
                let stride = pairs + PADDING;
                let rows = self.untransposed_strip.values(tile.rows * stride);
                pack_row_by_row(tile, rows, stride);
                let (from, to, columns) = (rows.as_ptr(), strip.as_mut_ptr(), tile.rows);
                Transposition { from, from_stride: stride, to, to_stride: columns, rows: pairs, columns }
                    .gather(self.instructions);
            }
        }
        strip.as_ptr()
    }
}

/// Each row of `tile` becomes a run of pairs. The runs start `stride` apart, and an odd last term is paired with zero.
unsafe fn pack_row_by_row(tile: Tile, packed: &mut [f32], stride: usize) {
    for (row, run) in packed.chunks_mut(stride).take(tile.rows).enumerate() {
        let terms = tile.moved_by(row * tile.row_stride).start.cast::<u16>();
        let (run, rest) = bytemuck::cast_slice_mut::<_, u16>(run).split_at_mut(tile.columns);
        rest[0] = 0;
        // SAFETY: passed on to the caller.
        unsafe {
            if tile.has_contiguous_rows() {
                run.copy_from_slice(std::slice::from_raw_parts(terms, tile.columns));
            } else {
                run.iter_mut().enumerate().for_each(|(term, to)| *to = terms.add(term * tile.column_stride).read());
            }
        }
    }
}

/// The transpose of [`pack_row_by_row`]: each two columns of `tile`, which must be contiguous, become a run of pairs.
unsafe fn pack_pair_by_pair(tile: Tile, packed: &mut [f32], stride: usize) {
    // SAFETY: passed on to the caller.
    let column = |index: usize| unsafe {
        std::slice::from_raw_parts(tile.moved_by(index * tile.column_stride).start.cast::<u16>(), tile.rows)
    };
    for (even, run) in (0..tile.columns).step_by(2).zip(packed.chunks_mut(stride)) {
        let run = bytemuck::cast_slice_mut::<_, [u16; 2]>(run).iter_mut().zip(column(even));
        if even + 1 < tile.columns {
            run.zip(column(even + 1)).for_each(|((pair, &first), &second)| *pair = [first, second]);
        } else {
            run.for_each(|(pair, &first)| *pair = [first, 0]);
        }
    }
}
