//! The passes that a row formula makes over several rows, one in each lane.

use std::marker::PhantomData;

use super::vector::F32Vector;
use crate::formula::Row;

/// `count` rows, from `first` on. Made only by a loop, from a span whose caller vouches for it.
pub struct LaneRows<'a, V, const I: usize> {
    pub operands: &'a [*mut f32],
    /// For each operand, from one column to the next.
    pub strides: &'a [usize],
    pub columns: usize,
    pub first: usize,
    pub count: usize,
    /// The number of inputs that are operands. The outputs follow them.
    pub inputs: usize,
    /// The operand that the first input is read from: the first output, once `sum_and_keep` has put terms there.
    pub first_input: usize,
    pub vector: PhantomData<V>,
}

impl<V: F32Vector, const I: usize> LaneRows<'_, V, I> {
    #[inline(always)]
    fn address(&self, operand: usize, column: usize) -> *mut f32 {
        self.operands[operand].wrapping_add(column * self.strides[operand] + self.first)
    }

    #[inline(always)]
    fn store(&self, operand: usize, column: usize, value: V) {
        // SAFETY: the operands hold these rows of that column.
        unsafe { value.store_first(self.address(operand, column), self.count) }
    }

    #[inline(always)]
    fn column(&self, column: usize) -> [V; I] {
        let mut inputs = [V::splat(column as f32); I];
        for i in 0..self.inputs {
            let operand = if i == 0 { self.first_input } else { i };
            // SAFETY: the operands hold these rows of that column.
            inputs[i] = unsafe { V::load_first(self.address(operand, column), self.count) };
        }
        inputs
    }
}

impl<V: F32Vector, const I: usize> Row<V, I> for LaneRows<'_, V, I> {
    #[inline(always)]
    fn length(&self) -> V {
        V::splat(self.columns as f32)
    }

    #[inline(always)]
    fn max(&mut self, term: impl Fn([V; I]) -> V) -> V {
        let mut max = V::from(f64::NEG_INFINITY);
        for column in 0..self.columns {
            max = max.max(term(self.column(column)));
        }
        max
    }

    #[inline(always)]
    fn sums<const K: usize>(&mut self, terms: impl Fn([V; I]) -> [V; K]) -> [V; K] {
        let mut sums = [V::from(0.0); K];
        for column in 0..self.columns {
            let terms = terms(self.column(column));
            for k in 0..K {
                sums[k] = sums[k] + terms[k];
            }
        }
        sums
    }

    #[inline(always)]
    fn sum_and_keep(&mut self, term: impl Fn([V; I]) -> V) -> V {
        let mut sum = V::from(0.0);
        for column in 0..self.columns {
            let term = term(self.column(column));
            self.store(self.inputs, column, term);
            sum = sum + term;
        }
        self.first_input = self.inputs;
        sum
    }

    #[inline(always)]
    fn write<const O: usize, const C: usize>(&mut self, values: impl Fn([V; I]) -> ([V; O], [V; C])) {
        const { assert!(C == 0, "rows that run side by side have no column sums") };
        for column in 0..self.columns {
            let (outputs, _) = values(self.column(column));
            for o in 0..O {
                self.store(self.inputs + o, column, outputs[o]);
            }
        }
    }

    #[inline(always)]
    fn finish<const K: usize>(&mut self, results: [V; K]) {
        for k in 0..K {
            self.store(self.operands.len() - K + k, 0, results[k]);
        }
    }
}
