//! A matrix product as addresses and strides, and its parts.

use std::ops::Range;

use candle_core::WithDType;

#[derive(Clone, Copy, PartialEq)]
pub struct Matrix<T> {
    pub first: *const T,
    pub rows: usize,
    pub columns: usize,
    pub row_stride: usize,
    pub column_stride: usize,
}

impl<T> Matrix<T> {
    fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let first = self.first.wrapping_add(rows.start * self.row_stride + columns.start * self.column_stride);
        Self { first, rows: rows.len(), columns: columns.len(), ..self }
    }
}

/// What the sums start from.
#[derive(Clone, Copy)]
pub enum Start<T> {
    Zero,
    /// One value for each column.
    Bias(*const T),
    Output,
}

// SAFETY: it is only an address. Whoever follows it answers for that.
unsafe impl<T> Sync for Start<T> {}

impl<T> Start<T> {
    pub fn at_column(self, column: usize) -> Self {
        match self {
            Self::Bias(bias) => Self::Bias(bias.wrapping_add(column)),
            start => start,
        }
    }
}

/// `output = a · b + start`, where the output's rows are contiguous.
#[derive(Clone, Copy)]
pub struct Product<T> {
    pub a: Matrix<T>,
    pub b: Matrix<T>,
    pub output: *mut T,
    pub output_stride: usize,
    pub start: Start<T>,
}

// SAFETY: it is only addresses. Whoever follows them answers for that.
unsafe impl<T> Sync for Product<T> {}

impl<T: Copy> Product<T> {
    pub fn rows(&self) -> usize {
        self.a.rows
    }

    pub fn columns(&self) -> usize {
        self.b.columns
    }

    /// The number of terms in each sum.
    pub fn depth(&self) -> usize {
        self.a.columns
    }

    /// Makes the output hold what the sums start from, unless that is zero, and says whether it does.
    ///
    /// # Safety
    /// The bias must be readable, and the output writable.
    pub unsafe fn write_start(&self) -> bool {
        if let Start::Bias(bias) = self.start {
            for row in 0..self.rows() {
                // SAFETY: passed on to the caller.
                unsafe { self.output.add(row * self.output_stride).copy_from_nonoverlapping(bias, self.columns()) };
            }
        }
        !matches!(self.start, Start::Zero)
    }

    /// Some of the terms of some of the sums. They still start from where the whole sums do.
    pub fn part(self, rows: Range<usize>, columns: Range<usize>, depths: Range<usize>) -> Self {
        Self {
            output: self.output.wrapping_add(rows.start * self.output_stride + columns.start),
            output_stride: self.output_stride,
            start: self.start.at_column(columns.start),
            a: self.a.part(rows, depths.clone()),
            b: self.b.part(depths, columns),
        }
    }

    pub fn with_rows(self, rows: Range<usize>) -> Self {
        self.part(rows, 0..self.columns(), 0..self.depth())
    }

    pub fn with_columns(self, columns: Range<usize>) -> Self {
        self.part(0..self.rows(), columns, 0..self.depth())
    }

    /// The same product in steps of at most `most_terms`, each of which adds to the one before. There is at least one.
    pub fn steps(self, most_terms: usize) -> impl Iterator<Item = Self> {
        (0..self.depth().max(1)).step_by(most_terms).map(move |first| {
            let step = self.part(0..self.rows(), 0..self.columns(), first..self.depth().min(first + most_terms));
            if first == 0 { step } else { Self { start: Start::Output, ..step } }
        })
    }
}

impl<T: WithDType> Product<T> {
    /// Whether plain loops would be done before `gemm` had started.
    pub fn is_tiny(&self) -> bool {
        (self.rows() * self.columns()).saturating_mul(self.depth()) <= 128 && matches!(self.start, Start::Zero)
    }

    /// For a [tiny](Self::is_tiny) product.
    ///
    /// # Safety
    /// The matrices must be in bounds, and no other thread may have the output.
    pub unsafe fn run_plainly(&self) {
        let element = |matrix: &Matrix<T>, row: usize, column: usize| {
            // SAFETY: passed on to the caller.
            unsafe { *matrix.first.add(row * matrix.row_stride + column * matrix.column_stride) }
        };
        for row in 0..self.rows() {
            for column in 0..self.columns() {
                let terms = (0..self.depth()).map(|term| element(&self.a, row, term) * element(&self.b, term, column));
                let sum = terms.fold(T::zero(), |sum, term| sum + term);
                // SAFETY: passed on to the caller.
                unsafe { self.output.add(row * self.output_stride + column).write(sum) };
            }
        }
    }
}
