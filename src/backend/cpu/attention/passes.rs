//! The passes over a tile's scores, which have a row for each key and a column for each query.

use super::block::Block;
use super::tiling::QUERIES_IN_A_STRIP;
use crate::backend::attention::job::Dropout;
use crate::backend::cpu::vector::{F32Vector, Vectorised};
use crate::formula::{attention_weight, weighted};

/// A value for each query of a strip.
pub type PerQuery = [f32; QUERIES_IN_A_STRIP];

#[inline(always)]
fn load<V: F32Vector>(values: &[f32]) -> V {
    // SAFETY: it reads only the slice.
    unsafe { V::load_first(values.as_ptr(), values.len().min(V::LANES)) }
}

#[inline(always)]
fn store<V: F32Vector>(vector: V, values: &mut [f32]) {
    // SAFETY: it writes only the slice.
    unsafe { vector.store_first(values.as_mut_ptr(), values.len().min(V::LANES)) }
}

pub struct AddBias<'a> {
    pub scores: &'a mut [f32],
    pub bias: &'a [f32],
}

impl Vectorised for AddBias<'_> {
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        for (score, &bias) in self.scores.iter_mut().zip(self.bias) {
            *score = if bias == f32::NEG_INFINITY { bias } else { *score + bias };
        }
    }
}

pub struct DropSome<'a> {
    pub values: &'a mut [f32],
    pub draws: &'a [f32],
    pub drops: Dropout,
}

impl Vectorised for DropSome<'_> {
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        let p = self.drops.p as f32;
        let scale = self.drops.scale() as f32;
        for (value, &draw) in self.values.iter_mut().zip(self.draws) {
            *value = if draw < p && !value.is_nan() { 0.0 } else { *value * scale };
        }
    }
}

/// A softmax that has seen some of its keys.
pub struct Running {
    pub max: PerQuery,
    /// The sum of the weights, which are relative to `max`.
    pub total: PerQuery,
    /// What the latest tile's rise of `max` makes of each earlier weight.
    pub correction: PerQuery,
}

impl Running {
    pub const START: Self = Self {
        max: [f32::MIN; QUERIES_IN_A_STRIP],
        total: [0.0; QUERIES_IN_A_STRIP],
        correction: [0.0; QUERIES_IN_A_STRIP],
    };
}

/// Turns one more tile's scores into weights.
pub struct OnlineSoftmax<'a> {
    pub scores: &'a mut Block,
    pub running: &'a mut Running,
}

impl Vectorised for OnlineSoftmax<'_> {
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        let Running { max, total, correction } = self.running;
        let queries = self.scores.columns;
        for first in (0..queries).step_by(V::LANES) {
            let earlier_max: V = load(&max[first..]);
            let mut new_max = earlier_max;
            for row in self.scores.values().chunks_exact(queries) {
                new_max = new_max.max(load::<V>(&row[first..]));
            }
            let mut sum = V::from(0.0);
            for row in self.scores.values_mut().chunks_exact_mut(queries) {
                let weight = attention_weight(load(&row[first..]), new_max);
                sum = sum + weight;
                store(weight, &mut row[first..]);
            }
            let factor = attention_weight(earlier_max, new_max);
            store(load::<V>(&total[first..]).mul_add(factor, sum), &mut total[first..]);
            store(new_max, &mut max[first..]);
            store(factor, &mut correction[first..]);
        }
    }
}

/// What the backward pass knows of each query's whole row.
pub struct WholeRows {
    pub max: PerQuery,
    pub share: PerQuery,
    /// The mean of the weights' gradients, by those weights.
    pub mean_gradient: PerQuery,
}

/// The dot product of each column of `left` with the same column of `right`.
///
/// It sums in the microkernel's order. So where one key takes a whole row, its weight's gradient is exactly their mean.
pub struct DotColumns<'a> {
    pub left: &'a Block,
    pub right: &'a Block,
    pub dots: &'a mut PerQuery,
}

impl Vectorised for DotColumns<'_> {
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        let queries = self.left.columns;
        for first in (0..queries).step_by(V::LANES) {
            let mut sum = V::from(0.0);
            let right_rows = self.right.values().chunks_exact(queries);
            for (left, right) in self.left.values().chunks_exact(queries).zip(right_rows) {
                sum = load::<V>(&left[first..]).mul_add(load::<V>(&right[first..]), sum);
            }
            store(sum, &mut self.dots[first..]);
        }
    }
}

/// Turns scores into their final weights, and the gradient of those into that of the scores.
pub struct Differentiate<'a> {
    pub scores: &'a mut Block,
    pub gradient: &'a mut Block,
    pub rows: &'a WholeRows,
}

impl Vectorised for Differentiate<'_> {
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        let queries = self.scores.columns;
        for first in (0..queries).step_by(V::LANES) {
            let max: V = load(&self.rows.max[first..]);
            let share: V = load(&self.rows.share[first..]);
            let mean: V = load(&self.rows.mean_gradient[first..]);
            let gradients = self.gradient.values_mut().chunks_exact_mut(queries);
            for (scores, gradient) in self.scores.values_mut().chunks_exact_mut(queries).zip(gradients) {
                let weight = attention_weight(load(&scores[first..]), max) * share;
                store(weight, &mut scores[first..]);
                store(weighted(weight, load::<V>(&gradient[first..]) - mean), &mut gradient[first..]);
            }
        }
    }
}
