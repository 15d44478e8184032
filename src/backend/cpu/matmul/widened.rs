//! Products in which some matrix is f16, bf16 or quantised. Each thread widens or packs one panel of each operand at a
//! time, and sums a block of the output in f32.

use std::ops::Range;

use candle_core::{DType, Result};
use half::bf16;

use super::blocks::multiply;
use super::paired::Paired;
use super::product::{Matrix, Product, Start};
use super::split::PARALLEL_FROM;
use crate::backend::cpu::matrices::Matrices;
use crate::backend::cpu::quantized::Decoder;
use crate::backend::cpu::simd::InstructionSet;
use crate::backend::cpu::stage::{Scratch, Tile};
use crate::backend::cpu::threads;

/// A block's most rows and columns, and a panel's terms. The three matrices stay in the second-level cache.
const SIDE: usize = 256;
/// Blocks are narrowed until there are this many, so that a small output keeps several threads busy.
const FEWEST_BLOCKS: usize = 8;
const FEWEST_COLUMNS: usize = 64;

/// The second factor.
#[derive(Clone, Copy)]
pub enum Right<'a> {
    Floats(&'a Matrices<'a>),
    Quantized { decoder: &'a Decoder<'a>, is_transposed: bool },
}

impl Right<'_> {
    /// Codes can be unpacked to the dtype of the `first` factor.
    fn dtype_beside(self, first: DType) -> DType {
        if let Self::Floats(b) = self { b.matrix(0).dtype } else { first }
    }
}

/// `output = a · b + start`. The shapes must fit each other, and the output must not be empty.
pub fn run(a: &Matrices, b: Right, start: Start<f32>, output: &Matrices) -> Result<()> {
    const NAME: &str = "matmul";
    let instructions = InstructionSet::current()?;
    let Tile { rows, columns: depth, .. } = a.matrix(0);
    let columns = output.matrix(0).columns;
    let count = a.count();

    let new_worker = || Worker {
        instructions,
        scratch: Scratch::new(),
        paired: Paired::for_product(a.matrix(0), b.dtype_beside(a.matrix(0).dtype), instructions),
    };
    let side = new_worker().side();
    let bands = rows.div_ceil(side);
    let height = rows.div_ceil(bands);
    let fewest_strips = FEWEST_BLOCKS.div_ceil(count * bands);
    let width = columns.div_ceil(fewest_strips).next_multiple_of(FEWEST_COLUMNS).min(side);
    let strips = columns.div_ceil(width);
    let is_parallel = (count * rows * columns).saturating_mul(depth) >= PARALLEL_FROM;
    threads::parallel_for(NAME, count * bands * strips, is_parallel, &|tasks| {
        let mut worker = new_worker();
        for task in tasks {
            let top = task % bands * height;
            let left = task / bands % strips * width;
            let index = task / bands / strips;
            let rows = top..rows.min(top + height);
            let columns = left..columns.min(left + width);
            let a = a.matrix(index).with_rows(rows.clone());
            let output = output.matrix(index).with_rows(rows).with_columns(columns.clone());
            let b = Strip { of: b, index, columns };
            // SAFETY: the tiles are in bounds, the bias has a value for each column, and each block belongs to one
            // task.
            unsafe { worker.sum_block(a, &b, start.at_column(left), output) };
        }
    })
}

/// Some columns of one of the second factor's matrices.
struct Strip<'a> {
    of: Right<'a>,
    index: usize,
    columns: Range<usize>,
}

struct Worker {
    instructions: InstructionSet,
    scratch: Scratch<f32>,
    paired: Option<Paired>,
}

impl Worker {
    fn side(&self) -> usize {
        // Their panels have half the bytes, and packing them takes twice the share of the time.
        if self.paired.is_some() { 2 * SIDE } else { SIDE }
    }

    /// The strip's rows for these terms. Those of a quantised matrix are unpacked, and last until the next call.
    fn panel(&mut self, strip: &Strip, terms: Range<usize>) -> Tile {
        let columns = strip.columns.clone();
        match strip.of {
            Right::Floats(b) => b.matrix(strip.index).with_columns(columns).with_rows(terms),
            Right::Quantized { decoder, is_transposed: true } => self.unpacked(decoder, columns, terms).transposed(),
            Right::Quantized { decoder, is_transposed: false } => self.unpacked(decoder, terms, columns),
        }
    }

    fn unpacked(&mut self, decoder: &Decoder, rows: Range<usize>, columns: Range<usize>) -> Tile {
        let room = self.scratch.block(3, rows.len() * columns.len());
        let dtype = if self.paired.is_some() { DType::BF16 } else { DType::F32 };
        let tile = Tile { rows: rows.len(), ..Tile::run(room.cast(), dtype, columns.len()) };
        // SAFETY: there is room for the values in f32.
        unsafe {
            match dtype {
                DType::BF16 => decoder.unpack(rows, columns, room.cast::<bf16>(), self.instructions),
                _ => decoder.unpack(rows, columns, room, self.instructions),
            }
        }
        tile
    }

    /// # Safety
    /// The tiles must be in bounds, and no other thread may have the output.
    unsafe fn sum_block(&mut self, a: Tile, b: &Strip, mut start: Start<f32>, output: Tile) {
        let sums = self.scratch.block(0, output.rows * output.columns);
        // SAFETY: passed on to the caller, and the sums have room for the output.
        unsafe {
            if matches!(start, Start::Output) {
                output.gather(sums, self.instructions);
            }
            for first in (0..a.columns.max(1)).step_by(self.side()) {
                let terms = first..a.columns.min(first + self.side());
                let panel = self.panel(b, terms.clone());
                self.multiply_panels(a.with_columns(terms), panel, start, sums);
                start = Start::Output;
            }
            output.scatter(sums, self.instructions);
        }
    }

    /// `sums = a · b + start`, where `sums` is contiguous.
    unsafe fn multiply_panels(&mut self, a: Tile, b: Tile, start: Start<f32>, sums: *mut f32) {
        // SAFETY: passed on to the caller, and each piece of scratch is large enough for its panel.
        unsafe {
            if let Some(paired) = &mut self.paired {
                return paired.multiply(a, b, start, sums);
            }
            let a = widen(a, self.scratch.block(1, a.rows * SIDE), self.instructions);
            let b = widen(b, self.scratch.block(2, SIDE * b.columns), self.instructions);
            let product = Product { a, b, output: sums, output_stride: b.columns, start };
            #[cfg(feature = "cblas")]
            if let Some(call) = super::accelerate::Call::new(product) {
                return call.run();
            }
            multiply(std::iter::once(product), self.instructions);
        }
    }
}

/// The panel in f32 with no gaps, by a copy if need be. A transposed one stays so, which spares it the transposition.
///
/// # Safety
/// The panel must be readable, and `room` must have room for it.
unsafe fn widen(panel: Tile, room: *mut f32, instructions: InstructionSet) -> Matrix<f32> {
    let Tile { rows, columns, .. } = panel;
    let (stored, row_stride, column_stride) =
        if panel.has_contiguous_rows() { (panel, columns, 1) } else { (panel.transposed(), 1, rows) };
    if stored.dtype == DType::F32 && stored.is_contiguous() {
        return Matrix { first: stored.start.cast(), rows, columns, row_stride, column_stride };
    }
    if rows * columns > 0 {
        // SAFETY: passed on to the caller.
        unsafe { stored.gather(room, instructions) };
    }
    Matrix { first: room, rows, columns, row_stride, column_stride }
}
