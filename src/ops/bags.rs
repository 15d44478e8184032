//! Reductions over runs of a matrix's rows, which may differ in length.

use std::collections::BTreeMap;
use std::iter::repeat_n;
use std::ops::Range;

use candle_core::{Result, Tensor, bail};

use super::indexing::slice_places;
use super::places;
use super::rearrange::{ids_on, select};
use super::views::{reshape, transpose};
use super::window::window_max;
use crate::backend::{Axis, Rule, filled};

/// The rows of each bag. Each begins where the last ends, and the first at 0.
pub struct Bags {
    name: &'static str,
    rows: Vec<Range<usize>>,
}

impl Bags {
    /// From where each bag begins, and then where the last ends.
    pub fn new(name: &'static str, bounds: &[usize]) -> Result<Self> {
        if let Some(first) = bounds.first().filter(|&&first| first > 0) {
            bail!("{name}: the first offset must be 0, but is {first}")
        }
        let rows = Vec::from_iter(bounds.windows(2).map(|pair| pair[0]..pair[1]));
        if let Some(Range { start, end }) = rows.iter().find(|rows| rows.start > rows.end) {
            bail!("{name}: the offsets must not fall, nor pass the number of ids, but {start} is followed by {end}")
        }
        Ok(Self { name, rows })
    }

    /// A row for each bag, in which an empty one has zeros.
    pub fn sums(&self, x: &Tensor) -> Result<Tensor> {
        let bag_of_each = self.rows.iter().zip(0..).flat_map(|(rows, bag)| repeat_n(bag, rows.len()));
        let ids = ids_on(self.name, x.device(), Vec::from_iter(bag_of_each).into_iter())?;
        places::sum(&slice_places(self.name, x, &ids, 0)?, None, &(self.rows.len(), x.dim(1)?).into(), x)
    }

    /// Likewise. At a tie the first row gets the gradient.
    pub fn maxima(&self, x: &Tensor) -> Result<Tensor> {
        let (name, width) = (self.name, x.dim(1)?);
        // Bags of similar lengths are pooled together, so that padding them at most doubles the rows.
        let mut by_length = BTreeMap::<usize, Vec<usize>>::new();
        for (bag, rows) in self.rows.iter().enumerate().filter(|(_, rows)| !rows.is_empty()) {
            by_length.entry(rows.len().next_power_of_two()).or_default().push(bag);
        }
        let mut maxima = filled(0.0, (self.rows.len(), width), x.dtype(), x.device())?;
        for (length, bags) in by_length {
            let row = |position: usize| {
                let rows = &self.rows[bags[position / length]];
                (rows.start + position % length).min(rows.end - 1)
            };
            let padded = reshape(&select(name, x, 0, bags.len() * length, row)?, (bags.len(), length, width))?;
            let whole = Axis { input: length, output: 1, rule: Rule::Adaptive };
            let largest = reshape(&window_max(name, &transpose(&padded, 1, 2)?, vec![whole])?, (bags.len(), width))?;
            let ids = ids_on(name, x.device(), bags.iter().map(|&bag| bag as i64))?;
            maxima = places::replace(&slice_places(name, &maxima, &ids, 0)?, &maxima, &largest)?;
        }
        Ok(maxima)
    }
}
