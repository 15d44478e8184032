//! Losses that draw the embeddings of alike samples together, and push the others apart.

use candle_core::{D, Result, Tensor, bail};

use super::criterion::{AnyCriterion, named};
use super::margin::{hinge, signs_for};
use super::pointwise::check_pair;
use super::reduction::Reduction;
use crate::config::{Options, options, require};
use crate::ops::{
    add, affine, common_shape, distances, is_equal, minimum, mul, mul_as, reshape, rsqrt, squeeze, sub, where_cond,
    widen,
};
use crate::tensor::with_size;

options! {
    /// The options of [`cosine_embedding_loss_with`].
    CosineEmbeddingOptions {
        /// The cosine that a pair that differs may have.
        margin: f64 = 0.0,
        /// How the pairs' losses are combined.
        reduction: Reduction = Reduction::Mean,
    }
    check { reduction.check_plain()?; }
}

options! {
    /// The options of [`triplet_margin_loss_with`].
    TripletMarginOptions {
        /// How much further the negative must be than the positive.
        margin: f64 = 1.0,
        /// The order of the distances' norm.
        p: f64 = 2.0,
        /// What is added to each difference.
        eps: f64 = 1e-6,
        /// Whether the negative's distance is that from the positive, where that is less.
        swap: bool = false,
        /// How the triplets' losses are combined.
        reduction: Reduction = Reduction::Mean,
    }
    check {
        require!(margin > 0.0, margin, "more than 0");
        reduction.check_plain()?;
    }
}

/// The mean of `1 − cos` where the target is 1, and of `max(0, cos − margin)` where it is −1, with a margin of 0. The
/// inputs are `(batch, size)` or `(size)`. One target may stand for all.
pub fn cosine_embedding_loss(input1: &Tensor, input2: &Tensor, target: &Tensor) -> Result<Tensor> {
    cosine_embedding_loss_with(input1, input2, target, CosineEmbeddingOptions::default())
}

/// [`cosine_embedding_loss`], with options.
pub fn cosine_embedding_loss_with(
    input1: &Tensor,
    input2: &Tensor,
    target: &Tensor,
    options: CosineEmbeddingOptions,
) -> Result<Tensor> {
    const NAME: &str = "cosine_embedding_loss";
    /// What PyTorch adds to each squared length.
    const EPS: f64 = 1e-12;
    let CosineEmbeddingOptions { margin, reduction } = options.checked(NAME)?;
    check_pair(NAME, input1, input2)?;
    if !(1..=2).contains(&input1.rank()) {
        bail!("{NAME}: the inputs must be (batch, size) or (size), but are {:?}", input1.dims())
    }
    let (a, b) = (widen(NAME, input1)?, widen(NAME, input2)?);
    let last = a.rank() - 1;
    let dot = |x, y| reshape(&mul_as(x, y, &with_size(a.dims(), last, 1).into(), a.dtype())?, &a.dims()[..last]);
    let inverse_length = |x| rsqrt(&add(&dot(x, x)?, EPS)?);
    let cosines = mul(&mul(&dot(&a, &b)?, inverse_length(&a)?)?, inverse_length(&b)?)?;

    let signs = signs_for(NAME, &cosines, target)?;
    let unless_alike = where_cond(&is_equal(&signs, -1.0)?, hinge(&sub(&cosines, margin)?)?, 0.0)?;
    let losses = where_cond(&is_equal(&signs, 1.0)?, affine(&cosines, -1.0, 1.0)?, unless_alike)?;
    reduction.apply(&losses, input1.dtype())
}

/// The mean of `max(0, margin + ‖anchor − positive‖ − ‖anchor − negative‖)`, with a margin of 1. The lengths are along
/// the last dimension. The tensors have one rank, and broadcast.
pub fn triplet_margin_loss(anchor: &Tensor, positive: &Tensor, negative: &Tensor) -> Result<Tensor> {
    triplet_margin_loss_with(anchor, positive, negative, TripletMarginOptions::default())
}

/// [`triplet_margin_loss`], with options.
pub fn triplet_margin_loss_with(
    anchor: &Tensor,
    positive: &Tensor,
    negative: &Tensor,
    options: TripletMarginOptions,
) -> Result<Tensor> {
    const NAME: &str = "triplet_margin_loss";
    let TripletMarginOptions { margin, p, eps, swap, reduction } = options.checked(NAME)?;
    let shapes = [anchor, positive, negative].map(Tensor::dims);
    if shapes.iter().any(|shape| shape.is_empty() || shape.len() != anchor.rank()) {
        bail!("{NAME}: the anchor, the positive and the negative must have one rank, of 1 or more, but are {shapes:?}")
    }
    let dtype = anchor.dtype();
    [positive, negative].iter().try_for_each(|other| common_shape(NAME, anchor, other).map(drop))?;
    // Widened once, so that a gradient of two terms is rounded once.
    let (anchor, positive, negative) = (&widen(NAME, anchor)?, &widen(NAME, positive)?, &widen(NAME, negative)?);
    let distance = |a, b| squeeze(&distances(NAME, a, b, p, eps)?, D::Minus1);
    let mut to_negative = distance(anchor, negative)?;
    if swap {
        to_negative = minimum(&to_negative, distance(positive, negative)?)?;
    }
    reduction.apply(&hinge(&sub(&add(&distance(anchor, positive)?, margin)?, to_negative)?)?, dtype)
}

impl AnyCriterion for CosineEmbeddingOptions {
    fn loss_of(&self, tensors: &[&Tensor]) -> Result<Tensor> {
        let [input1, input2, target] = named(["input1", "input2", "target"], tensors)?;
        cosine_embedding_loss_with(input1, input2, target, self.clone())
    }
}

impl AnyCriterion for TripletMarginOptions {
    fn loss_of(&self, tensors: &[&Tensor]) -> Result<Tensor> {
        let [anchor, positive, negative] = named(["anchor", "positive", "negative"], tensors)?;
        triplet_margin_loss_with(anchor, positive, negative, self.clone())
    }
}
