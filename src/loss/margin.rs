//! Losses that are zero once a score is ahead by a margin.

use candle_core::{Result, Tensor, bail};

use super::criterion::{AnyCriterion, Criterion, named};
use super::pointwise::{Kernels, Pointwise, check_pair};
use super::reduction::Reduction;
use super::targets::class_dim;
use super::weights::Weights;
use crate::backend::filled;
use crate::config::{Options, options, require};
use crate::formula::Real;
use crate::ops::{add, affine, clamp, expand, gather, mean, mul, reshape, scatter, sqr, sub, to_dtype, widen};
use crate::tensor::{check_float, transfer};

options! {
    /// The options of [`margin_ranking_loss_with`].
    MarginRankingOptions {
        /// How far the higher score must be ahead.
        margin: f64 = 0.0,
        /// How the pairs' losses are combined.
        reduction: Reduction = Reduction::Mean,
    }
    check { reduction.check_plain()?; }
}

options! {
    /// The options of [`hinge_embedding_loss_with`].
    HingeEmbeddingOptions {
        /// How far apart a pair that differs must be.
        margin: f64 = 1.0,
        /// How the pairs' losses are combined.
        reduction: Reduction = Reduction::Mean,
    }
    check { reduction.check_plain()?; }
}

options! {
    /// The options of [`multi_margin_loss_with`].
    MultiMarginOptions {
        /// The power of each term: 1 or 2.
        p: usize = 1,
        /// How far the target's score must be ahead.
        margin: f64 = 1.0,
        /// One for each class. A sample's loss is multiplied by its target's.
        weight: Option<Weights> as impl Into<Weights> => Some = None,
        /// How the samples' losses are combined.
        reduction: Reduction = Reduction::Mean,
    }
    check {
        require!(p == 1 || p == 2, p, "1 or 2");
        reduction.check_plain()?;
    }
}

/// The mean of `max(0, margin − target·(input1 − input2))`, with a margin of 0. A target of 1 says that `input1` should
/// be the higher, and one of −1 the lower. One target may stand for all.
pub fn margin_ranking_loss(input1: &Tensor, input2: &Tensor, target: &Tensor) -> Result<Tensor> {
    margin_ranking_loss_with(input1, input2, target, MarginRankingOptions::default())
}

/// [`margin_ranking_loss`], with options.
pub fn margin_ranking_loss_with(
    input1: &Tensor,
    input2: &Tensor,
    target: &Tensor,
    options: MarginRankingOptions,
) -> Result<Tensor> {
    const NAME: &str = "margin_ranking_loss";
    let MarginRankingOptions { margin, reduction } = options.checked(NAME)?;
    check_pair(NAME, input1, input2)?;
    let leads = sub(&widen(NAME, input1)?, widen(NAME, input2)?)?;
    let signs = signs_for(NAME, &leads, target)?;
    reduction.apply(&hinge(&affine(&mul(&leads, signs)?, -1.0, margin)?)?, input1.dtype())
}

/// The mean of the distances `input` where the target is 1, and of `max(0, margin − input)` where it is −1, with a
/// margin of 1. One target may stand for all.
pub fn hinge_embedding_loss(input: &Tensor, target: &Tensor) -> Result<Tensor> {
    hinge_embedding_loss_with(input, target, HingeEmbeddingOptions::default())
}

/// [`hinge_embedding_loss`], with options.
pub fn hinge_embedding_loss_with(input: &Tensor, target: &Tensor, options: HingeEmbeddingOptions) -> Result<Tensor> {
    options.loss(input, target)
}

/// The mean over the samples of `Σ max(0, margin − input[target] + input[other]) / classes`, with a margin of 1. The
/// input is `(batch, classes)` or `(classes)`, and the targets are class indices.
pub fn multi_margin_loss(input: &Tensor, targets: &Tensor) -> Result<Tensor> {
    multi_margin_loss_with(input, targets, MultiMarginOptions::default())
}

/// [`multi_margin_loss`], with options.
pub fn multi_margin_loss_with(input: &Tensor, targets: &Tensor, options: MultiMarginOptions) -> Result<Tensor> {
    options.loss(input, targets)
}

impl AnyCriterion for MarginRankingOptions {
    fn loss_of(&self, tensors: &[&Tensor]) -> Result<Tensor> {
        let [input1, input2, target] = named(["input1", "input2", "target"], tensors)?;
        margin_ranking_loss_with(input1, input2, target, self.clone())
    }
}

impl Criterion for HingeEmbeddingOptions {
    fn loss(&self, input: &Tensor, target: &Tensor) -> Result<Tensor> {
        const NAME: &str = "hinge_embedding_loss";
        static KERNELS: Kernels = Kernels::of::<HingeEmbedding, 2, 3>();
        let Self { margin, reduction } = self.clone().checked(NAME)?;
        check_float(NAME, input.dtype())?;
        let signs = expand(&signs_for(NAME, input, target)?, input.shape())?;
        check_pair(NAME, input, &signs)?;
        KERNELS.apply(NAME, &[input, &signs], [margin, 0.0, 0.0], reduction)
    }
}

/// As in PyTorch, a target that is neither 1 nor −1 has both terms.
struct HingeEmbedding;

impl Pointwise<2> for HingeEmbedding {
    #[inline(always)]
    fn loss<R: Real>([x, sign]: [R; 2], [margin, ..]: [R; 3], share: R) -> R {
        let if_alike = R::select(sign.equals(-1.0), 0.0, x);
        let if_different = R::select(sign.equals(1.0) | x.greater_eq(margin), 0.0, margin - x);
        (if_alike + if_different) * share
    }

    #[inline(always)]
    fn slopes<R: Real>([x, sign]: [R; 2], [margin, ..]: [R; 3]) -> [R; 2] {
        let if_alike = R::select(sign.equals(-1.0), 0.0, 1.0);
        let if_different = R::select(sign.equals(1.0) | x.greater_eq(margin), 0.0, -1.0);
        [if_alike + if_different, 0.0.into()]
    }
}

impl Criterion for MultiMarginOptions {
    fn loss(&self, input: &Tensor, targets: &Tensor) -> Result<Tensor> {
        const NAME: &str = "multi_margin_loss";
        let Self { p, margin, weight, reduction } = self.clone().checked(NAME)?;
        let classes = input.dim(class_dim(NAME, input, targets)?)?;
        if input.rank() > 2 {
            bail!("{NAME}: the input must be (batch, classes) or (classes), but is {:?}", input.dims())
        }
        let weights = Weights::of_classes(&weight, classes, input, NAME)?;
        let samples = targets.elem_count();
        let scores = reshape(&widen(NAME, input)?, (samples, classes))?;
        let ids = reshape(&transfer(targets, input.device())?, (samples, 1))?;

        let own = gather(&scores, &ids, 1).map_err(|cause| cause.context(NAME))?;
        let shortfalls = hinge(&add(&scores, affine(&own, -1.0, margin)?)?)?;
        let terms = scatter(&shortfalls, &ids, &filled(0.0, ids.shape(), own.dtype(), own.device())?, 1)?;
        let mut losses = mean(&if p == 2 { sqr(&terms)? } else { terms }, 1)?;
        if weight.is_some() {
            losses = mul(&losses, gather(&weights, &reshape(&ids, samples)?, 0)?)?;
        }
        reduction.apply(&reshape(&losses, targets.shape())?, input.dtype())
    }
}

/// `max(0, x)`, with the gradient of PyTorch's `clamp_min`.
pub fn hinge(x: &Tensor) -> Result<Tensor> {
    clamp(x, 0.0, f64::INFINITY)
}

/// Targets of 1 and −1, in any dtype, as floats beside `terms`. There is one for each term, or one for all.
pub fn signs_for(name: &str, terms: &Tensor, target: &Tensor) -> Result<Tensor> {
    let signs = to_dtype(target, terms.dtype())?;
    match target.dims() {
        dims if dims == terms.dims() => Ok(signs),
        _ if target.elem_count() == 1 => reshape(&signs, ()),
        dims => bail!("{name}: the target must have shape {:?} or one element, but has shape {dims:?}", terms.dims()),
    }
}
