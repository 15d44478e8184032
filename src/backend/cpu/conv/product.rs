//! The innermost loop: a matrix product whose left side is read through two tables of offsets.

use crate::backend::cpu::vector::{F32Vector, Vectorised};

/// With two vectors to a row, their sums take 24 of 32 registers. With one they take 12 of 16.
pub const ROWS_IN_A_TILE: usize = 6;

/// `output[output_rows[r] + c] = start[c] + Σₜ left[rows[r] + terms[t]] · strip[t · strip_width + c]`
///
/// Whoever runs it vouches that all of that is in bounds, and that no other thread has the output.
pub struct Product<'a> {
    pub left: *const f32,
    pub rows: &'a [usize],
    pub terms: &'a [usize],
    pub strip: *const f32,
    /// One or two vectors.
    pub strip_width: usize,
    /// Those of the strip's columns that are written.
    pub columns: usize,
    /// With none, the sums are added to the output.
    pub start: Option<&'a [f32]>,
    pub output: *mut f32,
    pub output_rows: &'a [usize],
}

impl Vectorised for Product<'_> {
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        if self.columns > V::LANES { self.run_tiles::<V, 2>() } else { self.run_tiles::<V, 1>() }
    }
}

impl Product<'_> {
    #[inline(always)]
    fn run_tiles<V: F32Vector, const VECTORS: usize>(&self) {
        for (rows, output_rows) in self.rows.chunks(ROWS_IN_A_TILE).zip(self.output_rows.chunks(ROWS_IN_A_TILE)) {
            // A short tile computes its last row again.
            let mut left = [self.left; ROWS_IN_A_TILE];
            for row in 0..ROWS_IN_A_TILE {
                left[row] = self.left.wrapping_add(rows[row.min(rows.len() - 1)]);
            }
            let sums = self.sums::<V, VECTORS>(left);
            // Constant indices keep the sums in registers.
            for row in 0..ROWS_IN_A_TILE {
                if let Some(&offset) = output_rows.get(row) {
                    self.write(self.output.wrapping_add(offset), sums[row]);
                }
            }
        }
    }

    #[inline(always)]
    fn sums<V: F32Vector, const VECTORS: usize>(
        &self,
        left: [*const f32; ROWS_IN_A_TILE],
    ) -> [[V; VECTORS]; ROWS_IN_A_TILE] {
        let mut sums = [[V::from(0.0); VECTORS]; ROWS_IN_A_TILE];
        let mut strip = self.strip;
        for &term in self.terms {
            // SAFETY: see the type.
            unsafe {
                let mut right = [V::from(0.0); VECTORS];
                for vector in 0..VECTORS {
                    right[vector] = V::load(strip.add(vector * V::LANES));
                }
                for row in 0..ROWS_IN_A_TILE {
                    let factor = V::splat(left[row].add(term).read());
                    for vector in 0..VECTORS {
                        sums[row][vector] = factor.mul_add(right[vector], sums[row][vector]);
                    }
                }
            }
            strip = strip.wrapping_add(self.strip_width);
        }
        sums
    }

    #[inline(always)]
    fn write<V: F32Vector, const VECTORS: usize>(&self, output: *mut f32, sums: [V; VECTORS]) {
        let start = self.start.map_or(output.cast_const(), <[f32]>::as_ptr);
        for vector in 0..VECTORS {
            let column = vector * V::LANES;
            let count = V::LANES.min(self.columns - column);
            // SAFETY: see the type.
            unsafe { (V::load_first(start.add(column), count) + sums[vector]).store_first(output.add(column), count) };
        }
    }
}
