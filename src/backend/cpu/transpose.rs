//! Copies a column-major tile of f32 into a row-major one.

use super::memory::prefetch;
use super::simd::InstructionSet;

/// The rows of the patch that is moved at a time.
const HEIGHT: usize = 4;
/// Its columns, which are as many runs of the source, read side by side. More would crowd each other out of the cache.
const WIDTH: usize = 8;
const FLOATS_IN_A_LINE: usize = 16;

/// A source whose columns are `from_stride` apart, and a destination whose rows are `to_stride` apart.
#[derive(Clone, Copy)]
pub struct Transposition {
    pub from: *const f32,
    pub from_stride: usize,
    pub to: *mut f32,
    pub to_stride: usize,
    pub rows: usize,
    pub columns: usize,
}

impl Transposition {
    /// For a destination that stays in the cache. The source is read a few runs at a time.
    ///
    /// # Safety
    /// The source must be readable, and the destination writable.
    pub unsafe fn gather(self, instructions: InstructionSet) {
        // SAFETY: passed on to the caller.
        unsafe { self.run::<false>(instructions) }
    }

    /// The same for a source that stays in the cache. The destination is written a few runs at a time.
    pub unsafe fn scatter(self, instructions: InstructionSet) {
        // SAFETY: passed on to the caller.
        unsafe { self.run::<true>(instructions) }
    }

    unsafe fn run<const SCATTERS: bool>(self, instructions: InstructionSet) {
        // SAFETY: passed on to the caller. Both of x86's sets include AVX.
        unsafe {
            match instructions {
                #[cfg(target_arch = "x86_64")]
                InstructionSet::Avx512(_) | InstructionSet::Avx2(_) => self.run_with_avx::<SCATTERS>(),
                _ => self.by_patches::<SCATTERS>(transpose),
            }
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx")]
    unsafe fn run_with_avx<const SCATTERS: bool>(self) {
        // SAFETY: passed on to the caller.
        unsafe { self.by_patches::<SCATTERS>(|columns| transpose_with_avx(columns)) }
    }

    #[inline(always)]
    unsafe fn by_patches<const SCATTERS: bool>(self, transpose: impl Fn([Column; WIDTH]) -> [Row; HEIGHT] + Copy) {
        let Self { from, from_stride, to, to_stride, rows, columns } = self;
        let whole_rows = rows - rows % HEIGHT;
        let whole_columns = columns - columns % WIDTH;
        // SAFETY: every row and column below is within the tile.
        unsafe {
            if SCATTERS {
                for top in (0..whole_rows).step_by(HEIGHT) {
                    for left in (0..whole_columns).step_by(WIDTH) {
                        prefetch_runs::<HEIGHT>(to.wrapping_add(top * to_stride), to_stride, left);
                        self.move_patch(top, left, transpose);
                    }
                }
            } else {
                for left in (0..whole_columns).step_by(WIDTH) {
                    for top in (0..whole_rows).step_by(HEIGHT) {
                        prefetch_runs::<WIDTH>(from.wrapping_add(left * from_stride), from_stride, top);
                        self.move_patch(top, left, transpose);
                    }
                }
            }
            for column in 0..columns {
                let first_row = if column < whole_columns { whole_rows } else { 0 };
                for row in first_row..rows {
                    to.add(row * to_stride + column).write(from.add(column * from_stride + row).read());
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn move_patch(self, top: usize, left: usize, transpose: impl Fn([Column; WIDTH]) -> [Row; HEIGHT]) {
        let mut patch = [[0.0; HEIGHT]; WIDTH];
        // SAFETY: passed on to the caller.
        unsafe {
            for column in 0..WIDTH {
                patch[column] = self.from.add((left + column) * self.from_stride + top).cast::<Column>().read();
            }
            let patch = transpose(patch);
            for row in 0..HEIGHT {
                self.to.add((top + row) * self.to_stride + left).cast::<Row>().write(patch[row]);
            }
        }
    }
}

/// Asks for a `place` in the `COUNT` runs that come [`WIDTH`] after the `first`. They are too short and too far apart for
/// the CPU to foresee.
#[inline(always)]
fn prefetch_runs<const COUNT: usize>(first: *const f32, stride: usize, place: usize) {
    if place.is_multiple_of(FLOATS_IN_A_LINE) {
        for run in WIDTH..WIDTH + COUNT {
            prefetch(first.wrapping_add(run * stride + place));
        }
    }
}

type Column = [f32; HEIGHT];
type Row = [f32; WIDTH];

#[inline(always)]
fn transpose(columns: [Column; WIDTH]) -> [Row; HEIGHT] {
    [0, 1, 2, 3].map(|row| columns.map(|column| column[row]))
}

/// Each half of a register takes part in a transposition of four by four.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
#[inline]
fn transpose_with_avx(columns: [Column; WIDTH]) -> [Row; HEIGHT] {
    use std::arch::x86_64::{_mm256_set_m128, _mm256_unpackhi_ps, _mm256_unpacklo_ps};

    use bytemuck::cast;

    let register = |column: usize| _mm256_set_m128(cast(columns[column + HEIGHT]), cast(columns[column]));
    let interleave = |first, second| [_mm256_unpacklo_ps(first, second), _mm256_unpackhi_ps(first, second)];
    let [even_top, even_bottom] = interleave(register(0), register(2));
    let [odd_top, odd_bottom] = interleave(register(1), register(3));
    cast([interleave(even_top, odd_top), interleave(even_bottom, odd_bottom)])
}
