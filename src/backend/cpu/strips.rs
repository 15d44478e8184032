//! Cuts the lines of a job into strips of neighbours, for threads to share out.

use super::memory::Buffers;
use crate::backend::geometry::Geometry;

/// One operand's elements in a strip.
#[derive(Clone, Copy)]
pub struct Strided<T> {
    first: *mut T,
    /// From one line to the next.
    pub across: usize,
    /// From one position to the next.
    pub along: usize,
}

impl<T> Strided<T> {
    #[inline(always)]
    pub fn with_unit_step(self) -> Self {
        Self { along: 1, ..self }
    }

    #[inline(always)]
    pub fn at(self, line: usize, position: usize) -> *mut T {
        self.first.wrapping_add(line * self.across + position * self.along)
    }
}

#[derive(Clone, Copy)]
pub struct Strips<'a> {
    pub geometry: &'a Geometry,
    pub buffers: &'a Buffers<'a>,
    /// The most lines in one.
    pub width: usize,
}

impl Strips<'_> {
    pub fn count(self) -> usize {
        let plane = self.geometry.rows_per_plane();
        self.geometry.rows() / plane * plane.div_ceil(self.width)
    }

    /// The number of a strip's first line, and how many it has.
    pub fn lines(self, strip: usize) -> (usize, usize) {
        let plane = self.geometry.rows_per_plane();
        let in_a_plane = plane.div_ceil(self.width);
        let first = strip % in_a_plane * self.width;
        (strip / in_a_plane * plane + first, self.width.min(plane - first))
    }

    /// An operand, whose elements have the size of `T`, from a strip's first line on.
    pub fn operand<T>(self, index: usize, first_line: usize) -> Strided<T> {
        let operand = &self.geometry.operands[index];
        assert_eq!(operand.dtype.size_in_bytes(), size_of::<T>());
        let first = self.buffers.address(index, operand.dtype, self.geometry.row_offset(operand, first_line));
        Strided { first: first.cast(), across: operand.row_stride(), along: operand.column_stride() }
    }
}
