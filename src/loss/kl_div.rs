//! The Kullback-Leibler divergence.

use candle_core::{Result, Tensor};

use super::criterion::Criterion;
use super::pointwise::{Kernels, Pointwise, check_pair};
use super::reduction::Reduction;
use crate::config::options;
use crate::formula::{Real, mul_or_zero};

options! {
    /// The options of [`kl_div_with`].
    KLDivOptions {
        /// How the elements' losses are combined. [`Reduction::BatchMean`] gives the mean divergence of a sample.
        reduction: Reduction = Reduction::Mean,
        /// Whether the target holds logarithms too.
        log_target: bool = false,
    }
}

/// The mean of `t·(ln t − x)`, for log-probabilities `x` and probabilities `t` of the same shape and dtype. Where `t`
/// is 0, so is the loss.
pub fn kl_div(input: &Tensor, target: &Tensor) -> Result<Tensor> {
    kl_div_with(input, target, KLDivOptions::default())
}

/// [`kl_div`], with options.
pub fn kl_div_with(input: &Tensor, target: &Tensor, options: KLDivOptions) -> Result<Tensor> {
    options.loss(input, target)
}

impl Criterion for KLDivOptions {
    fn loss(&self, input: &Tensor, target: &Tensor) -> Result<Tensor> {
        const NAME: &str = "kl_div";
        static OF_PROBABILITIES: Kernels = Kernels::of::<Divergence<false>, 2, 3>();
        static OF_LOGARITHMS: Kernels = Kernels::of::<Divergence<true>, 2, 3>();

        check_pair(NAME, input, target)?;
        let kernels = if self.log_target { &OF_LOGARITHMS } else { &OF_PROBABILITIES };
        kernels.apply(NAME, &[input, target], [0.0; 3], self.reduction)
    }
}

struct Divergence<const LOG_TARGET: bool>;

impl<const LOG_TARGET: bool> Divergence<LOG_TARGET> {
    /// The target's probability, and by how much its logarithm exceeds `x`. Two that are both `-inf` are equal.
    #[inline(always)]
    fn probability_and_gap<R: Real>(x: R, target: R) -> [R; 2] {
        let [probability, logarithm] = if LOG_TARGET { [target.exp(), target] } else { [target, target.ln()] };
        [probability, R::select(logarithm.equals(x), 0.0, logarithm - x)]
    }
}

impl<const LOG_TARGET: bool> Pointwise<2> for Divergence<LOG_TARGET> {
    #[inline(always)]
    fn loss<R: Real>([x, target]: [R; 2], _: [R; 3], share: R) -> R {
        let [probability, gap] = Self::probability_and_gap(x, target);
        mul_or_zero(probability, gap * share)
    }

    #[inline(always)]
    fn slopes<R: Real>([x, target]: [R; 2], _: [R; 3]) -> [R; 2] {
        let [probability, gap] = Self::probability_and_gap(x, target);
        [-probability, if LOG_TARGET { mul_or_zero(probability, gap + 1.0) } else { gap + 1.0 }]
    }
}
