//! Stages a column-major tile of f32 or a half type, through a block of f32 whose rows are `pitch` apart.

use std::mem::MaybeUninit;

use candle_core::DType;

use super::simd::InstructionSet;
use super::stage::{Compute, Tile};
use super::transpose::Transposition;
use crate::tensor::compute_dtype;

/// Half types are converted a patch at a time, along its columns.
const PATCH_HEIGHT: usize = 128;
const PATCH_WIDTH: usize = 16;

impl Tile {
    /// Whether the two methods below take it, for a block of `T`.
    pub fn suits_transposition<T: Compute>(&self) -> bool {
        let is_in_f32 = T::DTYPE == DType::F32 && self.dtype.is_float() && compute_dtype(self.dtype) == DType::F32;
        is_in_f32 && self.row_stride == 1 && !self.has_contiguous_rows() && self.column_stride > 1
    }

    /// As safe as [`gather`](Self::gather).
    pub unsafe fn gather_transposed(self, block: *mut f32, pitch: usize, instructions: InstructionSet) {
        let into_block = |Self { rows, columns, .. }, from, from_stride, to| Transposition {
            from,
            from_stride,
            to,
            to_stride: pitch,
            rows,
            columns,
        };
        // SAFETY: passed on to the caller, and `wide` has room for a patch.
        unsafe {
            if self.dtype == DType::F32 {
                return into_block(self, self.start.cast(), self.column_stride, block).gather(instructions);
            }
            self.by_patches(block, pitch, |patch, wide, corner| {
                patch.transposed().gather(wide, instructions);
                into_block(patch, wide, patch.rows, corner).gather(instructions);
            });
        }
    }

    /// As safe as [`scatter`](Self::scatter).
    pub unsafe fn scatter_transposed(self, block: *mut f32, pitch: usize, instructions: InstructionSet) {
        let from_block = |tile: Self, from, to, to_stride| Transposition {
            from,
            from_stride: pitch,
            to,
            to_stride,
            rows: tile.columns,
            columns: tile.rows,
        };
        // SAFETY: as above.
        unsafe {
            if self.dtype == DType::F32 {
                return from_block(self, block, self.start.cast(), self.column_stride).scatter(instructions);
            }
            self.by_patches(block, pitch, |patch, wide, corner| {
                from_block(patch, corner, wide, patch.rows).gather(instructions);
                patch.transposed().scatter(wide, instructions);
            });
        }
    }

    /// Gives `visit` each patch, room for it in f32, and the place of its corner in `block`.
    fn by_patches(self, block: *mut f32, pitch: usize, visit: impl Fn(Self, *mut f32, *mut f32)) {
        let mut wide = [MaybeUninit::<f32>::uninit(); PATCH_HEIGHT * PATCH_WIDTH];
        for left in (0..self.columns).step_by(PATCH_WIDTH) {
            let strip = self.with_columns(left..self.columns.min(left + PATCH_WIDTH));
            for top in (0..self.rows).step_by(PATCH_HEIGHT) {
                let patch = strip.with_rows(top..self.rows.min(top + PATCH_HEIGHT));
                visit(patch, wide.as_mut_ptr().cast(), block.wrapping_add(top * pitch + left));
            }
        }
    }
}
