//! The innermost loop of convolutions and attention: a matrix product whose left side is read where it lies.
//!
//! `gemm` would pack both sides at each call, which takes too large a share of products this small.

use std::ops::Range;

use super::vector::{F32Vector, Vectorised};

/// With two vectors to a row, their sums take 24 of 32 registers. With one they take 12 of 16.
pub const ROWS_IN_A_TILE: usize = 6;

/// Where each of some rows or terms lies.
pub trait Offsets: Copy {
    fn count(self) -> usize;
    fn offset(self, index: usize) -> usize;
}

impl Offsets for &[usize] {
    #[inline(always)]
    fn count(self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn offset(self, index: usize) -> usize {
        self[index]
    }
}

/// Evenly spaced offsets, from zero.
#[derive(Clone, Copy)]
pub struct Steps {
    pub count: usize,
    pub stride: usize,
}

impl Offsets for Steps {
    #[inline(always)]
    fn count(self) -> usize {
        self.count
    }

    #[inline(always)]
    fn offset(self, index: usize) -> usize {
        index * self.stride
    }
}

/// What the sums are added to. A slice has a value for each column.
#[derive(Clone, Copy)]
pub enum Start<'a> {
    Zero,
    Bias(&'a [f32]),
    Output,
    OutputTimes(&'a [f32]),
}

impl Start<'_> {
    pub fn of_columns(self, columns: Range<usize>) -> Self {
        match self {
            Self::Bias(bias) => Self::Bias(&bias[columns]),
            Self::OutputTimes(factors) => Self::OutputTimes(&factors[columns]),
            Self::Zero | Self::Output => self,
        }
    }
}

/// `output[output_rows[r] + c] = start + Σₜ left[rows[r] + terms[t]] · strip[t · strip_stride + c]`
///
/// Whoever runs it vouches that all of that is in bounds, the strip's columns rounded up to whole vectors, and that no
/// other thread has the output.
pub struct Product<'a, O> {
    pub left: *const f32,
    pub rows: O,
    pub terms: O,
    pub strip: *const f32,
    pub strip_stride: usize,
    /// At most two vectors.
    pub columns: usize,
    pub start: Start<'a>,
    pub output: *mut f32,
    pub output_rows: O,
}

impl<O: Offsets> Vectorised for Product<'_, O> {
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        self.run_by::<V>(
            #[inline(always)]
            |left, right, sum| left.mul_add(right, sum),
        );
    }
}

/// A product in which each column has a left side of its own, one element after that of the column before. It has at
/// most one vector of columns, and a whole vector must be readable wherever its left side is.
pub struct Lanewise<'a, O>(pub Product<'a, O>);

impl<O: Offsets> Vectorised for Lanewise<'_, O> {
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        self.0.run_tiles::<V, 1>(
            #[inline(always)]
            // SAFETY: see the type.
            |left, right, sum| unsafe { V::load(left) }.mul_add(right, sum),
        );
    }
}

impl<O: Offsets> Product<'_, O> {
    /// With another `mul_add(left, right, sum)` than that of f32.
    #[inline(always)]
    pub fn run_by<V: F32Vector>(&self, mul_add: impl Fn(V, V, V) -> V + Copy) {
        let add_term = broadcasting(mul_add);
        if self.columns > V::LANES { self.run_tiles::<V, 2>(add_term) } else { self.run_tiles::<V, 1>(add_term) }
    }

    #[inline(always)]
    fn run_tiles<V: F32Vector, const VECTORS: usize>(&self, add_term: impl Fn(*const f32, V, V) -> V + Copy) {
        const ROWS_IN_A_SHORT_TILE: usize = 4;
        let mut first = 0;
        while first < self.rows.count() {
            // Two short tiles waste nothing on eight rows, which is what many powers of two leave.
            if matches!(self.rows.count() - first, 1..=4 | 7 | 8) {
                self.tile::<V, ROWS_IN_A_SHORT_TILE, VECTORS>(first, add_term);
                first += ROWS_IN_A_SHORT_TILE;
            } else {
                self.tile::<V, ROWS_IN_A_TILE, VECTORS>(first, add_term);
                first += ROWS_IN_A_TILE;
            }
        }
    }

    #[inline(always)]
    fn tile<V: F32Vector, const ROWS: usize, const VECTORS: usize>(
        &self,
        first: usize,
        add_term: impl Fn(*const f32, V, V) -> V,
    ) {
        let last = self.rows.count() - 1;
        // A tile that reaches past the last row computes that one again.
        let mut left = [self.left; ROWS];
        for row in 0..ROWS {
            left[row] = self.left.wrapping_add(self.rows.offset(last.min(first + row)));
        }
        let sums = self.sums::<V, ROWS, VECTORS>(left, add_term);
        // Constant indices keep the sums in registers.
        for row in 0..ROWS {
            if first + row <= last {
                self.write(self.output.wrapping_add(self.output_rows.offset(first + row)), sums[row]);
            }
        }
    }

    #[inline(always)]
    fn sums<V: F32Vector, const ROWS: usize, const VECTORS: usize>(
        &self,
        left: [*const f32; ROWS],
        add_term: impl Fn(*const f32, V, V) -> V,
    ) -> [[V; VECTORS]; ROWS] {
        let mut sums = [[V::from(0.0); VECTORS]; ROWS];
        let mut strip = self.strip;
        for index in 0..self.terms.count() {
            let term = self.terms.offset(index);
            // SAFETY: see the type.
            unsafe {
                let mut right = [V::from(0.0); VECTORS];
                for vector in 0..VECTORS {
                    right[vector] = V::load(strip.add(vector * V::LANES));
                }
                for row in 0..ROWS {
                    for vector in 0..VECTORS {
                        sums[row][vector] = add_term(left[row].add(term), right[vector], sums[row][vector]);
                    }
                }
            }
            strip = strip.wrapping_add(self.strip_stride);
        }
        sums
    }

    #[inline(always)]
    fn write<V: F32Vector, const VECTORS: usize>(&self, output: *mut f32, sums: [V; VECTORS]) {
        for vector in 0..VECTORS {
            let column = vector * V::LANES;
            let count = V::LANES.min(self.columns - column);
            // SAFETY: see the type.
            unsafe {
                let output = output.add(column);
                let total = match self.start {
                    Start::Zero => sums[vector],
                    Start::Bias(bias) => V::load_first(bias.as_ptr().add(column), count) + sums[vector],
                    Start::Output => V::load_first(output, count) + sums[vector],
                    Start::OutputTimes(factors) => {
                        let factors = V::load_first(factors.as_ptr().add(column), count);
                        V::load_first(output, count).mul_add(factors, sums[vector])
                    }
                };
                total.store_first(output, count);
            }
        }
    }
}

/// Gives `mul_add` one element of the left side in every lane.
#[inline(always)]
fn broadcasting<V: F32Vector>(mul_add: impl Fn(V, V, V) -> V + Copy) -> impl Fn(*const f32, V, V) -> V + Copy {
    #[inline(always)]
    // SAFETY: see `Product`.
    move |left, right, sum| mul_add(V::splat(unsafe { left.read() }), right, sum)
}
