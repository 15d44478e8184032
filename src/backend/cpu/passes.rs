//! The passes that a row formula makes over one row.

use super::memory::prefetch_run;
use super::vector::{Lanes, Vector, each_vector};
use crate::backend::signature::MAX_OPERANDS;
use crate::formula::{MAX_ROW_RESULTS, Row};

/// A sum starts afresh after this many vectors.
const VECTORS_IN_A_BLOCK: usize = 32;

/// Made only by a row loop, from a span whose caller vouches for it.
pub struct CpuRow<V: Vector, const I: usize> {
    pub operands: [*mut V::Element; MAX_OPERANDS],
    /// The operands of the row after this one.
    pub next: [*mut V::Element; MAX_OPERANDS],
    /// The last operands, the very last first.
    pub results: [*mut V::Element; MAX_ROW_RESULTS],
    pub columns: usize,
    /// Whether the last input is the column's number.
    pub has_column_index: bool,
}

impl<V: Vector, const I: usize> CpuRow<V, I> {
    #[inline(always)]
    fn load(&self, operand: usize, Lanes { start, count }: Lanes) -> V {
        // SAFETY: the lanes lie within the row.
        unsafe { V::load_first(self.operands[operand].add(start), count) }
    }

    #[inline(always)]
    fn store(&self, operand: usize, Lanes { start, count }: Lanes, value: V) {
        // SAFETY: the lanes lie within the row, and `count` is at most the vector's length.
        unsafe { value.store_first(self.operands[operand].add(start), count) }
    }

    #[inline(always)]
    fn inputs(&self, lanes: Lanes) -> [V; I] {
        let mut inputs = [V::from(0.0); I];
        for i in 0..I {
            inputs[i] =
                if self.has_column_index && i == I - 1 { V::numbers_from(lanes.start) } else { self.load(i, lanes) };
        }
        inputs
    }

    /// Sums in blocks, which keeps the rounding error of a long row small.
    #[inline(always)]
    fn sum_with<const K: usize>(&self, terms: impl Fn(Lanes) -> [V; K]) -> [V; K] {
        let block = VECTORS_IN_A_BLOCK * V::LANES;
        let mut totals = [V::from(0.0); K];
        for start in (0..self.columns).step_by(block) {
            let mut sums = [V::from(0.0); K];
            each_vector::<V>(
                start,
                self.columns.min(start + block),
                #[inline(always)]
                |lanes| {
                    let terms = terms(lanes);
                    for k in 0..K {
                        sums[k] = sums[k] + padded(terms[k], lanes, 0.0);
                    }
                },
            );
            for k in 0..K {
                totals[k] = totals[k] + sums[k];
            }
        }
        for total in &mut totals {
            *total = total.lane_sum();
        }
        totals
    }
}

#[inline(always)]
fn padded<V: Vector>(value: V, lanes: Lanes, padding: f64) -> V {
    if lanes.count == V::LANES { value } else { value.keep_first(lanes.count, padding) }
}

impl<V: Vector, const I: usize> Row<V, I> for CpuRow<V, I> {
    #[inline(always)]
    fn length(&self) -> V {
        V::from(self.columns as f64)
    }

    #[inline(always)]
    fn max(&mut self, term: impl Fn([V; I]) -> V) -> V {
        let mut max = V::from(f64::NEG_INFINITY);
        each_vector::<V>(
            0,
            self.columns,
            #[inline(always)]
            |lanes| {
                max = max.max(padded(term(self.inputs(lanes)), lanes, f64::NEG_INFINITY));
            },
        );
        max.lane_max()
    }

    #[inline(always)]
    fn sums<const K: usize>(&mut self, terms: impl Fn([V; I]) -> [V; K]) -> [V; K] {
        self.sum_with(
            #[inline(always)]
            |lanes| terms(self.inputs(lanes)),
        )
    }

    #[inline(always)]
    fn sum_and_keep(&mut self, term: impl Fn([V; I]) -> V) -> V {
        let [sum] = self.sum_with(
            #[inline(always)]
            |lanes| {
                let term = term(self.inputs(lanes));
                self.store(I, lanes, term);
                [term]
            },
        );
        self.operands[0] = self.operands[I];
        sum
    }

    #[inline(always)]
    fn write<const O: usize, const C: usize>(&mut self, values: impl Fn([V; I]) -> ([V; O], [V; C])) {
        each_vector::<V>(
            0,
            self.columns,
            #[inline(always)]
            |lanes| {
                // The next row's first pass would otherwise wait for memory with nothing to compute.
                for operand in 0..I + O {
                    prefetch_run(self.next[operand].wrapping_add(lanes.start), V::LANES);
                }
                let (outputs, terms) = values(self.inputs(lanes));
                for o in 0..O {
                    self.store(I + o, lanes, outputs[o]);
                }
                for c in 0..C {
                    self.store(I + O + c, lanes, self.load(I + O + c, lanes) + terms[c]);
                }
            },
        );
    }

    #[inline(always)]
    fn finish<const K: usize>(&mut self, results: [V; K]) {
        for k in 0..K {
            // SAFETY: a formula that calls this is launched with that many row results as its last operands.
            unsafe { self.results[K - 1 - k].write(results[k].first()) }
        }
    }
}
