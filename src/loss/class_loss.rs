//! What the cross-entropies share: their options, and the formulas for class indices.

use candle_core::{Result, Tensor};

use super::reduction::Reduction;
use super::targets::Targets;
use super::weights::Weights;
use crate::autograd::Op;
use crate::backend::{Kernel, Launch};
use crate::config::{options, require};
use crate::formula::{Real, Row, RowMap, pass};
use crate::ops::{IndexNames, LOG_SOFTMAX, below_max, is_ignored, mask, mul, sum_along};

options! {
    /// The options of [`cross_entropy_with`](super::cross_entropy_with) and
    /// [`linear_cross_entropy_with`](super::linear_cross_entropy_with).
    CrossEntropyOptions {
        /// One for each class. With class indices, the mean then divides by the sum of the targets' weights.
        weight: Option<Weights> as impl Into<Weights> => Some = None,
        /// A target that adds nothing to the loss, its gradient or the count of samples.
        ignore_index: i64 = -100,
        /// The share of each target that is spread evenly over all classes.
        label_smoothing: f64 = 0.0,
        /// How the samples' losses are combined.
        reduction: Reduction = Reduction::Mean,
    }
    check {
        require!((0.0..=1.0).contains(&label_smoothing), label_smoothing, "from 0 to 1");
        reduction.check_plain()?;
    }
}

/// Each kernel reads the logits, the targets and any class weights, as `inputs[0]`, `inputs[1]` and `inputs[2]`. The
/// launch appends the element's class index, as `inputs[I - 1]`.
pub struct Kernels {
    /// Gives the sample's share of the loss.
    pub loss: Kernel,
    /// Also gives the gradient of the sample's whole loss, which may overwrite the logits.
    pub loss_and_slopes: Kernel,
    /// Reads the gradient of the sample's share last, and gives that of the logits.
    pub gradient: Kernel,
    /// Gives what each log-probability is multiplied by in the loss.
    pub factors: Kernel,
}

impl Kernels {
    const fn of<const WEIGHTED: bool, const INPUTS: usize, const WITH_GRADIENT: usize>() -> Self {
        Self {
            loss: Kernel::rows_often_short::<Loss<WEIGHTED, false>, INPUTS, 3>(),
            loss_and_slopes: Kernel::rows::<Loss<WEIGHTED, true>, INPUTS, 3>(),
            gradient: Kernel::rows_often_short::<LogitsGradient<WEIGHTED>, WITH_GRADIENT, 3>(),
            factors: Kernel::rows::<Factors<WEIGHTED>, INPUTS, 3>(),
        }
    }
}

/// The cross-entropy of any logits with some class indices.
#[derive(Clone)]
pub struct ClassLoss {
    pub targets: Targets,
    pub kernels: &'static Kernels,
    /// The kernels' options: the smoothing, each sample's share of the loss, and the index to ignore.
    pub options: [f64; 3],
    /// One for each class.
    pub weights: Option<Tensor>,
}

impl ClassLoss {
    /// `input` gives the dtype and the device.
    pub fn new<W: IndexNames>(
        targets: &Tensor,
        class_count: usize,
        input: &Tensor,
        options: &CrossEntropyOptions,
    ) -> Result<Self> {
        static PLAIN: Kernels = Kernels::of::<false, 3, 4>();
        static WEIGHTED: Kernels = Kernels::of::<true, 4, 5>();

        let &CrossEntropyOptions { ref weight, ignore_index, label_smoothing, reduction } = options;
        let targets = Targets::new::<W>(targets, class_count, input, weight, ignore_index, reduction)?;
        Ok(Self {
            kernels: if weight.is_some() { &WEIGHTED } else { &PLAIN },
            options: [label_smoothing, targets.share, ignore_index as f64],
            weights: targets.weights.as_ref().map(|weights| weights.of_classes.clone()),
            targets,
        })
    }

    /// The loss in ops that can be differentiated again. The logits are in f32 or f64, and `classes` broadcast to them.
    pub fn composed(&self, name: &'static str, logits: &Tensor, classes: &Tensor, dim: usize) -> Result<Tensor> {
        let weights = self.weights.as_ref().map(|weights| along_classes(weights, logits.rank())).transpose()?;
        let launch = Launch::new(name, &self.kernels.factors, logits).along(dim)?.options(&self.options);
        let [factors] = launch.read(logits)?.read(classes)?.read_all(&weights)?.write(logits.dtype()).run()?;
        let terms = mask(name, &LOG_SOFTMAX.apply(name, logits, dim as isize, 1.0)?, factors.into_tensor())?;
        let loss = self.targets.reduction.composed(&sum_along(&terms, dim)?, self.targets.classes.shape())?;
        self.targets.correction.iter().try_fold(loss, |loss, correction| mul(&loss, correction))
    }

    /// Saves what the kernels read besides the logits.
    pub fn save_in(&self, op: &mut Op) {
        for tensor in self.weights.iter().chain([&self.targets.classes]) {
            op.save(tensor);
        }
    }
}

/// A vector with one value for each class, as it broadcasts to logits of this rank.
pub fn along_classes(values: &Tensor, rank: usize) -> Result<Tensor> {
    (2..rank).try_fold(values.clone(), |values, _| values.unsqueeze(1))
}

/// The share of a sample's target that falls on this class, times the class's weight.
#[inline(always)]
fn target_weight<R: Real, const WEIGHTED: bool, const I: usize>(inputs: [R; I], smoothing: R, class_count: R) -> R {
    let on_each = smoothing / class_count;
    let share = R::select(inputs[I - 1].equals(inputs[1]), R::from(1.0) - smoothing + on_each, on_each);
    if WEIGHTED { share * inputs[2] } else { share }
}

/// The sum of [`target_weight`] over the classes.
#[inline(always)]
fn total_target_weight<R: Real, const WEIGHTED: bool, const I: usize>(row: &mut impl Row<R, I>, smoothing: R) -> R {
    if !WEIGHTED {
        return R::from(1.0);
    }
    let class_count = row.length();
    pass!(row.sums(|inputs| [target_weight::<R, WEIGHTED, I>(inputs, smoothing, class_count)]))[0]
}

/// `share · (max − x) / 2`. It is halved because the gap between two finite logits can overflow.
#[inline(always)]
pub fn half_gap<R: Real>(x: R, max: R, share: R) -> R {
    R::select(share.equals(0.0), 0.0, below_max(x * 0.5, max * 0.5) * -share)
}

struct Loss<const WEIGHTED: bool, const WITH_SLOPES: bool>;

impl<const WEIGHTED: bool, const WITH_SLOPES: bool, const I: usize> RowMap<I, 3> for Loss<WEIGHTED, WITH_SLOPES> {
    const INTEGER_INPUTS: &[usize] = &[1];
    const HAS_COLUMN_INDEX: bool = true;

    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, I>, [smoothing, scale, ignore_index]: [R; 3]) {
        let class_count = row.length();
        let total_weight = total_target_weight::<R, WEIGHTED, I>(row, smoothing);
        let max = pass!(row.max(|inputs| inputs[0]));
        let [total, half_gaps, ignored] = pass!(row.sums(|inputs| [
            below_max(inputs[0], max).scaled_exp(),
            half_gap(inputs[0], max, target_weight::<R, WEIGHTED, I>(inputs, smoothing, class_count)),
            R::select(is_ignored(inputs[1], ignore_index, class_count), 1.0, 0.0),
        ]));
        let half_loss = (total * R::UNSCALE).ln().mul_add(total_weight * 0.5, half_gaps);
        row.finish([R::select(ignored.greater(0.0), 0.0, half_loss * (scale * 2.0))]);
        if WITH_SLOPES {
            let inverse = R::from(1.0) / total;
            pass!(row.write(|inputs| {
                let probability = below_max(inputs[0], max).scaled_exp() * inverse;
                let slope =
                    probability * total_weight - target_weight::<R, WEIGHTED, I>(inputs, smoothing, class_count);
                ([R::select(ignored.greater(0.0), 0.0, slope)], [])
            }));
        }
    }
}

struct Factors<const WEIGHTED: bool>;

impl<const WEIGHTED: bool, const I: usize> RowMap<I, 3> for Factors<WEIGHTED> {
    const INTEGER_INPUTS: &[usize] = &[1];
    const HAS_COLUMN_INDEX: bool = true;

    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, I>, [smoothing, scale, ignore_index]: [R; 3]) {
        let class_count = row.length();
        pass!(row.write(|inputs| {
            let factor = target_weight::<R, WEIGHTED, I>(inputs, smoothing, class_count) * -scale;
            ([R::select(is_ignored(inputs[1], ignore_index, class_count), 0.0, factor)], [])
        }));
    }
}

struct LogitsGradient<const WEIGHTED: bool>;

impl<const WEIGHTED: bool, const I: usize> RowMap<I, 3> for LogitsGradient<WEIGHTED> {
    const INTEGER_INPUTS: &[usize] = &[1];
    const HAS_COLUMN_INDEX: bool = true;

    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, I>, [smoothing, scale, ignore_index]: [R; 3]) {
        let class_count = row.length();
        let total_weight = total_target_weight::<R, WEIGHTED, I>(row, smoothing);
        let max = pass!(row.max(|inputs| inputs[0]));
        let inverse = R::from(1.0) / pass!(row.sum_and_keep(|inputs| below_max(inputs[0], max).scaled_exp()));
        pass!(row.write(|inputs| {
            let probability = inputs[0] * inverse;
            let slope = probability * total_weight - target_weight::<R, WEIGHTED, I>(inputs, smoothing, class_count);
            let grad = inputs[I - 2];
            ([R::select(is_ignored(inputs[1], ignore_index, class_count), 0.0, slope * (grad * scale))], [])
        }));
    }
}
