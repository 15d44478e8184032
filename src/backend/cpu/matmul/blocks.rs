//! One thread's products, fed to `gemm` in blocks that stay in the caches.

use super::library::gemm;
use super::product::{Matrix, Product, Start};
use super::split::{CACHED_BLOCK, shares};
use crate::backend::cpu::simd::InstructionSet;
use crate::backend::cpu::stage::{Compute, Scratch, Tile};

/// `gemm` chooses its order of summation by the shape that it is given, but never splits this many terms.
const MOST_TERMS: usize = 512;
/// Up to this many rows, `gemm` reads a `b` with contiguous rows where it lies.
const ROWS_IN_A_BAND: usize = 48;

/// # Safety
/// The products' matrices must be in bounds, and no other thread may have their outputs.
pub unsafe fn multiply<T: Compute>(products: impl Iterator<Item = Product<T>>, instructions: InstructionSet) {
    let mut staging = Staging { scratch: Scratch::new(), holds: None, instructions };
    for step in products.flat_map(|product| product.steps(MOST_TERMS)) {
        if !gains_from_bands(&step) {
            // SAFETY: passed on to the caller.
            unsafe { gemm(step, instructions) };
            continue;
        }
        for columns in shares(step.columns(), CACHED_BLOCK / step.depth().max(1)) {
            let mut strip = step.with_columns(columns);
            // SAFETY: passed on to the caller.
            unsafe {
                strip.b = staging.with_contiguous_rows(strip.b);
                shares(strip.rows(), ROWS_IN_A_BAND).for_each(|rows| gemm(strip.with_rows(rows), instructions));
            }
        }
    }
}

/// Whether to take the rows in bands, as suits a linear layer's forward pass. `gemm` is slow to pack its transposed
/// weight, and a bias that was written to the whole output first would have left the caches again.
fn gains_from_bands<T: Copy>(product: &Product<T>) -> bool {
    let is_like_a_layer = product.b.column_stride != 1 || matches!(product.start, Start::Bias(_));
    is_like_a_layer && product.rows() >= ROWS_IN_A_BAND && product.columns() > 1
}

/// A copy of the latest block of `b` that needed one.
struct Staging<T> {
    scratch: Scratch<T>,
    holds: Option<Matrix<T>>,
    instructions: InstructionSet,
}

impl<T: Compute> Staging<T> {
    /// # Safety
    /// `matrix` must be in bounds. The result lasts until the next call.
    unsafe fn with_contiguous_rows(&mut self, matrix: Matrix<T>) -> Matrix<T> {
        let Matrix { first, rows, columns, row_stride, column_stride } = matrix;
        if column_stride == 1 {
            return matrix;
        }
        let copy = self.scratch.block(0, rows * columns);
        if self.holds.replace(matrix) != Some(matrix) {
            let start = first.cast_mut().cast();
            let tile = Tile { start, dtype: T::DTYPE, rows, columns, row_stride, column_stride };
            // SAFETY: the matrix is in bounds, and the copy is its size.
            unsafe { tile.gather(copy, self.instructions) };
        }
        Matrix { first: copy, rows, columns, row_stride: columns, column_stride: 1 }
    }
}
