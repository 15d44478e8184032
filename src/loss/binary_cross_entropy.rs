//! The loss of independent yes-or-no answers.

use candle_core::{Result, Tensor};

use super::criterion::Criterion;
use super::pointwise::{Kernels, Pointwise, check_pair};
use super::reduction::Reduction;
use super::weights::Weights;
use crate::backend::{Kernel, total};
use crate::config::{Options, options};
use crate::formula::{Real, Row, RowMap, mul_or_zero, pass};
use crate::ops::Check;
use crate::tensor::compute_dtype;

const NAME: &str = "binary_cross_entropy";
/// PyTorch's bounds, which keep the loss and its slope finite at 0 and 1.
const LOWEST_LOGARITHM: f64 = -100.0;
const LOWEST_VARIANCE: f64 = 1e-12f32 as f64;

options! {
    /// The options of [`binary_cross_entropy_with`].
    BCEOptions {
        /// What each element's loss is multiplied by. It broadcasts to the input.
        weight: Option<Weights> as impl Into<Weights> => Some = None,
        /// How the elements' losses are combined.
        reduction: Reduction = Reduction::Mean,
    }
    check { reduction.check_plain()?; }
}

options! {
    /// The options of [`binary_cross_entropy_with_logits_with`].
    BCEWithLogitsOptions {
        /// What each element's loss is multiplied by. It broadcasts to the input.
        weight: Option<Weights> as impl Into<Weights> => Some = None,
        /// How the elements' losses are combined.
        reduction: Reduction = Reduction::Mean,
        /// What the loss of a positive target is multiplied by. It broadcasts to the input.
        pos_weight: Option<Weights> as impl Into<Weights> => Some = None,
    }
    check { reduction.check_plain()?; }
}

/// The mean of `−t·ln p − (1 − t)·ln(1 − p)`, for probabilities `p` and targets `t` of the same shape and dtype.
///
/// A logarithm is at least −100. A value outside 0 to 1 is an error, and the host waits for a GPU to find one, except
/// within [`defer_checks`](crate::defer_checks).
pub fn binary_cross_entropy(probabilities: &Tensor, targets: &Tensor) -> Result<Tensor> {
    binary_cross_entropy_with(probabilities, targets, BCEOptions::default())
}

/// [`binary_cross_entropy`], with options.
pub fn binary_cross_entropy_with(probabilities: &Tensor, targets: &Tensor, options: BCEOptions) -> Result<Tensor> {
    options.loss(probabilities, targets)
}

/// The mean of `−t·ln σ(x) − (1 − t)·ln σ(−x)`, for logits `x` and targets `t` of the same shape and dtype.
pub fn binary_cross_entropy_with_logits(logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
    binary_cross_entropy_with_logits_with(logits, targets, BCEWithLogitsOptions::default())
}

/// [`binary_cross_entropy_with_logits`], with options.
pub fn binary_cross_entropy_with_logits_with(
    logits: &Tensor,
    targets: &Tensor,
    options: BCEWithLogitsOptions,
) -> Result<Tensor> {
    options.loss(logits, targets)
}

impl Criterion for BCEOptions {
    fn loss(&self, input: &Tensor, target: &Tensor) -> Result<Tensor> {
        static KERNELS: Kernels = Kernels::of::<OfProbabilities, 3, 4>();
        let Self { weight, reduction } = self.clone().checked(NAME)?;
        check_pair(NAME, input, target)?;
        let weight = Weights::of_elements(&weight, input, NAME, "weight")?;
        check_range(input, target)?;
        KERNELS.apply(NAME, &[input, target, &weight], [0.0; 3], reduction)
    }
}

impl Criterion for BCEWithLogitsOptions {
    fn loss(&self, input: &Tensor, target: &Tensor) -> Result<Tensor> {
        const NAME: &str = "binary_cross_entropy_with_logits";
        static KERNELS: Kernels = Kernels::of::<OfLogits, 4, 5>();
        let Self { weight, reduction, pos_weight } = self.clone().checked(NAME)?;
        check_pair(NAME, input, target)?;
        let weight = Weights::of_elements(&weight, input, NAME, "weight")?;
        let pos_weight = Weights::of_elements(&pos_weight, input, NAME, "pos_weight")?;
        KERNELS.apply(NAME, &[input, target, &weight, &pos_weight], [0.0; 3], reduction)
    }
}

fn check_range(input: &Tensor, target: &Tensor) -> Result<()> {
    const KERNEL: Kernel = Kernel::rows::<CountOutOfRange, _, _>();
    let describe = |_, [count, _]: [f64; 2]| {
        format!(
            "{NAME}: the input and the target must be from 0 to 1, but at {count} places they are not; \
             for logits, use {NAME}_with_logits"
        )
    };
    let count = total(NAME, &KERNEL, &[input, target], &[], compute_dtype(input.dtype()))?.into_tensor();
    Check { op: NAME, limit: 0, describe }.refuse_any(&count)
}

#[inline(always)]
fn is_out_of_range<R: Real>(x: R, target: R) -> R::Mask {
    x.less(0.0) | x.greater(1.0) | target.less(0.0) | target.greater(1.0)
}

struct CountOutOfRange;

impl RowMap<2, 0> for CountOutOfRange {
    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 2>, _: [R; 0]) {
        let count = pass!(row.sums(|[x, target]| [R::select(is_out_of_range(x, target), 1.0, 0.0)]));
        row.finish(count);
    }
}

/// `ln x` and `ln(1 − x)`, each at least [`LOWEST_LOGARITHM`].
#[inline(always)]
fn bounded_logarithms<R: Real>(x: R) -> [R; 2] {
    [x.ln().max(LOWEST_LOGARITHM), (-x).ln_1p().max(LOWEST_LOGARITHM)]
}

/// Under `defer_checks`, an element that is out of range has no loss and no gradient.
struct OfProbabilities;

impl Pointwise<3> for OfProbabilities {
    #[inline(always)]
    fn loss<R: Real>([x, target, weight]: [R; 3], _: [R; 3], share: R) -> R {
        let [of_yes, of_no] = bounded_logarithms(x);
        R::select(is_out_of_range(x, target), 0.0, ((target - 1.0) * of_no - target * of_yes) * (weight * share))
    }

    #[inline(always)]
    fn slopes<R: Real>([x, target, weight]: [R; 3], _: [R; 3]) -> [R; 2] {
        let variance = (x * (R::from(1.0) - x)).max(LOWEST_VARIANCE);
        let [of_yes, of_no] = bounded_logarithms(x);
        let along_target = of_no - of_yes;
        let is_wrong = is_out_of_range(x, target);
        [R::select(is_wrong, 0.0, (x - target) / variance * weight), R::select(is_wrong, 0.0, along_target * weight)]
    }
}

/// With `p` for `pos_weight`, the loss is `p·t·softplus(−x) + (1 − t)·softplus(x)`.
struct OfLogits;

impl Pointwise<4> for OfLogits {
    #[inline(always)]
    fn loss<R: Real>([x, target, weight, pos_weight]: [R; 4], _: [R; 3], share: R) -> R {
        let both_sides = (pos_weight - 1.0).mul_add(target, 1.0);
        let wrong_side = R::select(x.less(0.0), pos_weight * target, R::from(1.0) - target);
        let unweighted = x.neg_abs().softplus().mul_add(both_sides * share, mul_or_zero(x.abs(), wrong_side * share));
        mul_or_zero(unweighted, weight)
    }

    #[inline(always)]
    fn slopes<R: Real>([x, target, weight, pos_weight]: [R; 4], _: [R; 3]) -> [R; 2] {
        // From the tail of the sigmoid, so that a confident and right answer keeps its small gradient.
        let tail = x.neg_abs().sigmoid() * (pos_weight - 1.0).mul_add(target, 1.0);
        let along_input = R::select(x.less(0.0), tail - pos_weight * target, R::from(1.0) - target - tail);
        let straight = mul_or_zero(-x, R::select(x.less(0.0), pos_weight, 1.0));
        let along_target = x.neg_abs().softplus().mul_add(pos_weight - 1.0, straight);
        [along_input * weight, mul_or_zero(along_target, weight)]
    }
}
