//! What the cross-entropies share: their targets, each sample's share of the loss, and the formulas.

use candle_core::{DType, Device, Result, Tensor, bail};

use super::reduction::Reduction;
use crate::backend::mul;
use crate::config::{options, require};
use crate::formula::{Real, Row, RowMap, pass};
use crate::ops::{Indices, MOST_EXACT, Wording, below_max, is_ignored};
use crate::tensor::{Fresh, compute_dtype, transfer};

options! {
    /// The options of [`cross_entropy_with`](super::cross_entropy_with) and
    /// [`linear_cross_entropy_with`](super::linear_cross_entropy_with).
    CrossEntropyOptions {
        /// A target that adds nothing to the loss, its gradient or the count of samples.
        ignore_index: i64 = -100,
        /// The share of each target that is spread evenly over all classes.
        label_smoothing: f64 = 0.0,
        /// How the samples' losses are combined.
        reduction: Reduction = Reduction::Mean,
    }
    check { require!((0.0..=1.0).contains(&label_smoothing), label_smoothing, "from 0 to 1"); }
}

/// Targets that have been checked, or will be when `defer_checks` ends.
pub struct Targets {
    /// On the device of the logits.
    pub classes: Tensor,
    pub reduction: Reduction,
    /// What each sample's loss is multiplied by.
    pub share: f64,
    /// Those of the formulas.
    pub options: [f64; 3],
    /// Where only the device knows the count, the formulas take the mean over all targets, and this scalar corrects it.
    pub correction: Option<Tensor>,
}

impl Targets {
    /// `dtype` and `device` are those of the logits.
    pub fn new<W: Wording>(
        targets: &Tensor,
        class_count: usize,
        CrossEntropyOptions { ignore_index, label_smoothing, reduction }: CrossEntropyOptions,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        if !targets.dtype().is_int() {
            bail!("{}: the targets must be integer class indices, but have dtype {}", W::OP, targets.dtype().as_str())
        }
        if class_count > MOST_EXACT {
            bail!("{}: {class_count} classes are more than the limit of {MOST_EXACT}", W::OP)
        }
        let indices = Indices { tensor: targets, choices: class_count, ignored: Some(ignore_index) };
        let (counted, correction) = if indices.are_deferred() {
            let all_over_counted = indices.check_on_device::<W>(compute_dtype(dtype))?;
            let correction = (reduction == Reduction::Mean).then(|| transfer(&all_over_counted, device));
            (targets.elem_count(), correction.transpose()?)
        } else {
            (indices.check_on_host::<W>()?.into_iter().filter(|&index| index != ignore_index).count(), None)
        };
        let share = reduction.scale(counted);
        let options = [label_smoothing, share, ignore_index as f64];
        Ok(Self { classes: transfer(&targets.detach(), device)?, reduction, share, options, correction })
    }

    /// The result in `dtype`, from the samples' losses.
    pub fn combine(&self, losses: Fresh, dtype: DType) -> Result<Fresh> {
        let shape = self.classes.shape();
        match &self.correction {
            Some(factor) => mul(&self.reduction.combine(losses, shape, factor.dtype())?.into_tensor(), factor, dtype),
            None => self.reduction.combine(losses, shape, dtype),
        }
    }
}

/// The share of a sample's target that falls on `class`.
#[inline(always)]
fn wanted_share<R: Real>(class: R, target: R, smoothing: R, class_count: R) -> R {
    let on_each = smoothing / class_count;
    R::select(class.equals(target), R::from(1.0) - smoothing + on_each, on_each)
}

/// Gives the row its loss as its result. Returns the largest logit, and the sum of the scaled exponentials below it.
#[inline(always)]
fn finish_with_loss<R: Real>(row: &mut impl Row<R, 3>, [smoothing, scale, ignore_index]: [R; 3]) -> [R; 2] {
    let class_count = row.length();
    let max = pass!(row.max(|[x, ..]| x));
    // Gaps are halved, because that between two finite logits can overflow.
    let [total, half_gap, ignored] = pass!(row.sums(|[x, target, class]| {
        let share = wanted_share(class, target, smoothing, class_count);
        let half_gap = R::select(share.equals(0.0), 0.0, below_max(x * 0.5, max * 0.5) * -share);
        let ignored = R::select(is_ignored(target, ignore_index, class_count), 1.0, 0.0);
        [below_max(x, max).scaled_exp(), half_gap, ignored]
    }));
    let half_loss = (total * R::UNSCALE).ln().mul_add(0.5, half_gap);
    row.finish([R::select(ignored.greater(0.0), 0.0, half_loss * (scale * 2.0))]);
    [max, total]
}

/// From the logits and the target to the sample's share of the loss.
pub struct Loss;

impl RowMap<3, 3> for Loss {
    const INTEGER_INPUTS: &[usize] = &[1];
    const NUMBERS_COLUMNS: bool = true;

    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 3>, options: [R; 3]) {
        finish_with_loss(row, options);
    }
}

/// [`Loss`], and the gradient of the sample's whole loss, which may overwrite the logits.
pub struct LossAndSlopes;

impl RowMap<3, 3> for LossAndSlopes {
    const INTEGER_INPUTS: &[usize] = &[1];
    const NUMBERS_COLUMNS: bool = true;

    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 3>, options: [R; 3]) {
        let [smoothing, _, ignore_index] = options;
        let class_count = row.length();
        let [max, total] = finish_with_loss(row, options);
        let inverse = R::from(1.0) / total;
        pass!(row.write(|[x, target, class]| {
            let slope = below_max(x, max).scaled_exp() * inverse - wanted_share(class, target, smoothing, class_count);
            ([R::select(is_ignored(target, ignore_index, class_count), 0.0, slope)], [])
        }));
    }
}

/// From the logits, the target and the gradient of [`Loss`] to that of the logits.
pub struct LogitsGradient;

impl RowMap<4, 3> for LogitsGradient {
    const INTEGER_INPUTS: &[usize] = &[1];
    const NUMBERS_COLUMNS: bool = true;

    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 4>, [smoothing, scale, ignore_index]: [R; 3]) {
        let class_count = row.length();
        let max = pass!(row.max(|[x, ..]| x));
        let inverse = R::from(1.0) / pass!(row.sum_and_keep(|[x, ..]| below_max(x, max).scaled_exp()));
        pass!(row.write(|[weight, target, grad, class]| {
            let gradient = (weight * inverse - wanted_share(class, target, smoothing, class_count)) * (grad * scale);
            ([R::select(is_ignored(target, ignore_index, class_count), 0.0, gradient)], [])
        }));
    }
}
