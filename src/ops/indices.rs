//! Checks and counts indices, such as classes or tokens, on the host or on their GPU.

use std::fmt::Display;

use candle_core::{DType, Result, Tensor, bail};

use super::deferred::{Check, is_deferred};
use crate::backend::{Kernel, Launch, are_all_below, flat_indices};
use crate::formula::{Real, Row, RowMap, pass};
use crate::tensor::{download, elements};

/// Kernels see integers as f32, which is exact up to this value.
pub const MAX_EXACT_INDEX: usize = 1 << f32::MANTISSA_DIGITS;

/// The words that an op's error messages use for its indices.
pub trait IndexNames {
    const OP: &'static str;
    const INDEX: &'static str;
    /// What the indices select, such as "classes".
    const CHOICES: &'static str;
}

pub struct Indices<'a> {
    /// Of an integer dtype.
    pub tensor: &'a Tensor,
    pub choices: usize,
    /// An index that is skipped, and so may be out of range.
    pub ignored: Option<i64>,
}

impl Indices<'_> {
    /// Whether they should be checked [on their device](Self::check_on_device).
    pub fn are_deferred(&self) -> bool {
        let are_exact = (1..=MAX_EXACT_INDEX).contains(&self.tensor.elem_count())
            && self.choices <= MAX_EXACT_INDEX
            && self.ignored.is_none_or(|ignored| ignored.unsigned_abs() < MAX_EXACT_INDEX as u64);
        is_deferred(self.tensor.device()) && are_exact
    }

    /// Checks them on the host or on their device, whichever is due.
    pub fn check<W: IndexNames>(&self) -> Result<()> {
        if self.are_deferred() {
            return self.check_on_device::<W>(DType::F32).map(drop);
        }
        let on_host = download(&self.tensor.detach())?;
        if are_all_below(&on_host, self.choices)? { Ok(()) } else { self.check_each::<W>(&elements(&on_host)?) }
    }

    /// Returns all the indices, or an error for the first that is out of range.
    pub fn check_on_host<W: IndexNames>(&self) -> Result<Vec<i64>> {
        let indices = elements::<i64>(self.tensor)?;
        self.check_each::<W>(&indices)?;
        Ok(indices)
    }

    fn check_each<W: IndexNames>(&self, indices: &[i64]) -> Result<()> {
        let is_wrong = |&index: &i64| Some(index) != self.ignored && !(0..self.choices as i64).contains(&index);
        match indices.iter().position(is_wrong) {
            Some(position) => bail!("{}", out_of_range::<W>(indices[position], position, self.choices)),
            None => Ok(()),
        }
    }

    /// An index out of range becomes an error when `defer_checks` ends. Returns a scalar in `dtype`: the number of
    /// indices divided by the number that are not ignored.
    pub fn check_on_device<W: IndexNames>(&self, dtype: DType) -> Result<Tensor> {
        const KERNEL: Kernel = Kernel::rows::<CheckIndices, _, _>();
        let row = flat_indices(self.tensor)?;
        let options = [self.choices as f64, self.ignored.map_or(f64::INFINITY, |ignored| ignored as f64)];
        let launch = Launch::new(W::OP, &KERNEL, &row).options(&options).read(&row)?;
        let results = (0..4).fold(launch, |launch, _| launch.row_results(dtype)).run()?;
        let [all_over_counted, failed, index, position] = results.map(|result| result.with_shape(()).into_tensor());

        let describe = |choices, [index, position]: [f64; 2]| {
            let rounded = if index.abs() < MAX_EXACT_INDEX as f64 { "" } else { "of about " };
            out_of_range::<W>(format_args!("{rounded}{index}"), position as usize, choices)
        };
        Check { op: W::OP, limit: self.choices, describe }.defer(&failed, [&index, &position])?;
        Ok(all_over_counted)
    }
}

/// The id that candle's indexed reads pass over. Its 255 in u8 is a real id, so that is left out.
pub fn padding_id(dtype: DType) -> i64 {
    if dtype == DType::I64 { i64::MAX } else { u32::MAX.into() }
}

fn out_of_range<W: IndexNames>(index: impl Display, position: usize, choices: usize) -> String {
    format!("{}: {} {index} (at position {position}) is out of range for {choices} {}", W::OP, W::INDEX, W::CHOICES)
}

/// Whether an index is the ignored one or is out of range. The range is checked elsewhere.
#[inline(always)]
pub fn is_ignored<R: Real>(index: R, ignored: R, choices: R) -> R::Mask {
    index.equals(ignored) | index.less(0.0) | index.greater_eq(choices)
}

/// Reads all indices as one row. Gives their number divided by the number not ignored, a value that is positive if any
/// is out of range, and the first such index and its position.
struct CheckIndices;

impl RowMap<2, 2> for CheckIndices {
    const INTEGER_INPUTS: &[usize] = &[0];
    const HAS_COLUMN_INDEX: bool = true;

    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 2>, [choices, ignored]: [R; 2]) {
        let length = row.length();
        let first_wrong = -pass!(row.max(|[index, position]| {
            let is_wrong = is_ignored(index, ignored, choices) & !index.equals(ignored);
            -R::select(is_wrong, position, length)
        }));
        let [counted, wrong_index] = pass!(row.sums(|[index, position]| [
            R::select(is_ignored(index, ignored, choices), 0.0, 1.0),
            R::select(position.equals(first_wrong), index, 0.0),
        ]));
        row.finish([length / counted.max(1.0), length - first_wrong, wrong_index, first_wrong]);
    }
}
