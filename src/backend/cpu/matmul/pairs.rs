//! Products of bf16 on AMD's Zen 4 and later, where one instruction multiplies two pairs in each lane and adds both to
//! an f32 sum. It takes subnormal numbers for zero.
//!
//! A pair of neighbouring terms has the size of an f32, and travels as one.

use std::arch::x86_64::{__m512, __m512bh, _mm512_dpbf16_ps};
use std::mem::transmute;
use std::sync::LazyLock;

use candle_core::DType;

use super::product;
use crate::backend::cpu::microkernel::{Product, Start, Steps};
use crate::backend::cpu::registers::Avx512Floats;
use crate::backend::cpu::simd::InstructionSet;
use crate::backend::cpu::stage::{Scratch, Tile};
use crate::backend::cpu::transpose::Transposition;

/// With fewer rows, packing the right side takes longer than widening it.
const FEWEST_ROWS: usize = 4;
/// Keeps the rows of a packed panel out of each other's cache sets.
const PADDING: usize = 16;

/// Proof that the CPU has the instruction, and one thread's room for packed operands.
pub struct Pairs {
    instructions: InstructionSet,
    left: Scratch<f32>,
    strip: Scratch<f32>,
    untransposed_strip: Scratch<f32>,
}

impl Pairs {
    /// `None` unless pairs are the faster way to multiply `a` by a matrix of `b_dtype`.
    pub fn for_product(a: Tile, b_dtype: DType, instructions: InstructionSet) -> Option<Self> {
        // Intel's chips have the instruction too, but by its published timings they multiply f32 faster.
        static IS_FAST: LazyLock<bool> = LazyLock::new(|| {
            let vendor = raw_cpuid::CpuId::new().get_vendor_info();
            is_x86_feature_detected!("avx512bf16") && vendor.is_some_and(|vendor| vendor.as_str() == "AuthenticAMD")
        });
        let suits = [a.dtype, b_dtype] == [DType::BF16; 2] && a.rows >= FEWEST_ROWS && a.columns > 0;
        let is_available = matches!(instructions, InstructionSet::Avx512(_)) && *IS_FAST;
        (suits && is_available).then(|| Self {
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
                run_over_pairs(&Product {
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
                    .run(self.instructions);
            }
        }
        strip.as_ptr()
    }
}

/// # Safety
/// The CPU must have the features, and the caller vouches for the product.
#[target_feature(enable = "avx512bf16,avx512dq,avx512vl")]
unsafe fn run_over_pairs(product: &Product<Steps>) {
    product.run_by::<Avx512Floats>(|left, right, sums| {
        // SAFETY: a vector is two registers, which may hold any bits.
        unsafe {
            let left = transmute::<Avx512Floats, [__m512bh; 2]>(left);
            let right = transmute::<Avx512Floats, [__m512bh; 2]>(right);
            let sums = transmute::<Avx512Floats, [__m512; 2]>(sums);
            let sums = [_mm512_dpbf16_ps(sums[0], left[0], right[0]), _mm512_dpbf16_ps(sums[1], left[1], right[1])];
            transmute::<[__m512; 2], Avx512Floats>(sums)
        }
    });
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
