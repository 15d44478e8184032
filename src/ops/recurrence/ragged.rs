//! A recurrence over sequences of unequal length.
//!
//! The longest come first, so those that are still running at any step are the batch's first rows. Between two lengths
//! they stay the same, and that stretch is one ordinary recurrence. So no padding is ever read.

use std::cmp::Reverse;

use candle_core::{Result, Tensor};

use super::cell::State;
use super::sweep::Recurrence;
use crate::ops::cat::cat;
use crate::ops::dtype::{to_dtype, widen};
use crate::ops::pad::{PadMode, pad};
use crate::ops::rearrange::select;
use crate::ops::views::narrow;

const NAME: &str = "lengths";

/// The lengths of a batch that isn't empty. Each is at least 1.
pub struct Lengths {
    /// The samples, from the longest down.
    order: Vec<usize>,
    /// Where each sample stands in that order.
    ranks: Vec<usize>,
    stretches: Vec<Stretch>,
}

/// Some steps, which the same `rows` sequences all have.
struct Stretch {
    start: usize,
    steps: usize,
    rows: usize,
}

impl Lengths {
    pub fn new(lengths: &[usize]) -> Self {
        let mut order = Vec::from_iter(0..lengths.len());
        order.sort_by_key(|&sample| Reverse(lengths[sample]));
        let mut ranks = vec![0; lengths.len()];
        let mut stretches = Vec::new();
        let mut start = 0;
        for (rank, &sample) in order.iter().enumerate().rev() {
            ranks[sample] = rank;
            if lengths[sample] > start {
                stretches.push(Stretch { start, steps: lengths[sample] - start, rows: rank + 1 });
                start = lengths[sample];
            }
        }
        Self { order, ranks, stretches }
    }

    /// `x`, whose samples lie along dim 1, with the longest first.
    pub fn sort(&self, x: &Tensor) -> Result<Tensor> {
        select(NAME, x, 1, self.order.len(), |rank| self.order[rank])
    }

    /// Undoes [`sort`](Self::sort).
    pub fn unsort(&self, x: &Tensor) -> Result<Tensor> {
        select(NAME, x, 1, self.ranks.len(), |sample| self.ranks[sample])
    }

    /// [`Recurrence::run`] for a sorted batch. Past a sequence's end the output is zeros, and its state stays.
    pub fn run(&self, call: Recurrence) -> Result<(Tensor, State)> {
        let (length, batch, _) = call.x.dims3()?;
        // So that a half type's state isn't rounded between the stretches.
        let x = widen(NAME, call.x)?;
        let weights = &call.weights.map(|weight| widen(NAME, weight))?;
        let mut state = call.first.map(|state| widen(NAME, state))?;

        let mut stretches = Vec::from_iter(&self.stretches);
        if call.is_reversed {
            stretches.reverse();
        }
        let mut outputs = Vec::new();
        for &Stretch { start, steps, rows } in stretches {
            let x = &narrow(&narrow(&x, 0, start, steps)?, 1, 0, rows)?;
            let first = &state.map(|state| narrow(state, 0, 0, rows))?;
            let (output, last) = Recurrence { x, first, weights, ..call }.run()?;
            state = last.zip(&state, |last, all| cat(&[last, &narrow(all, 0, rows, batch - rows)?], 0))?;
            outputs.push(with_zeros_after(&output, 1, batch)?);
        }
        if call.is_reversed {
            outputs.reverse();
        }
        let rounded = |wide: &Tensor| to_dtype(wide, call.x.dtype());
        Ok((rounded(&with_zeros_after(&cat(&outputs, 0)?, 0, length)?)?, state.map(rounded)?))
    }
}

/// A sequence, padded to `size` along `dim`.
fn with_zeros_after(x: &Tensor, dim: usize, size: usize) -> Result<Tensor> {
    let mut amounts = vec![0; 2 * (x.rank() - dim) - 1];
    match size - x.dim(dim)? {
        0 => return Ok(x.clone()),
        missing => amounts.push(missing as isize),
    }
    pad(x, &amounts, PadMode::Constant(0.0))
}
