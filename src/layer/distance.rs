//! How alike the vectors of two inputs are.

use candle_core::{Result, Tensor};

use crate::activation::module;
use crate::config::{Options, options, require};
use crate::ops::{common_shape, cosine_along, distances, reshape, to_dtype};
use crate::tensor::resolve_dim;

options! {
    /// The options of a [`CosineSimilarity`].
    #[derive(Copy)]
    CosineSimilarityOptions {
        /// The dimension along which the vectors lie. A negative one counts from the end.
        dim: isize = 1,
        /// The least that a length counts as.
        eps: f64 = 1e-8,
    }
    check { require!(eps >= 0.0, eps, "at least 0"); }
}

options! {
    /// The options of a [`PairwiseDistance`].
    #[derive(Copy)]
    PairwiseDistanceOptions {
        /// The order of the norm.
        p: f64 = 2.0,
        /// What is added to each difference.
        eps: f64 = 1e-6,
        /// Whether the last dimension stays, with a size of 1.
        keepdim: bool = false,
    }
}

module! {
    /// The cosines of the angles between the vectors of two inputs.
    #[derive(Default)]
    CosineSimilarity(CosineSimilarityOptions) {}
}

module! {
    /// `‖x1 − x2 + eps‖ₚ` along the last dimension.
    #[derive(Default)]
    PairwiseDistance(PairwiseDistanceOptions) {}
}

impl CosineSimilarity {
    /// The cosines, for inputs that broadcast.
    pub fn forward(&self, x1: &Tensor, x2: &Tensor) -> Result<Tensor> {
        const NAME: &str = "cosine_similarity";
        let whole = x1.detach().broadcast_as(common_shape(NAME, x1, x2)?)?;
        cosine_along(x1, x2, resolve_dim(NAME, &whole, self.options.dim)?, self.options.eps)
    }
}

impl PairwiseDistance {
    /// The distances, for inputs that broadcast.
    pub fn forward(&self, x1: &Tensor, x2: &Tensor) -> Result<Tensor> {
        pairwise_distance(x1, x2, self.options)
    }
}

/// The forward pass of a [`PairwiseDistance`].
pub fn pairwise_distance(x1: &Tensor, x2: &Tensor, options: PairwiseDistanceOptions) -> Result<Tensor> {
    const NAME: &str = "pairwise_distance";
    let PairwiseDistanceOptions { p, eps, keepdim } = options.checked(NAME)?;
    let kept = to_dtype(&distances(NAME, x1, x2, p, eps)?, x1.dtype())?;
    match kept.dims() {
        [others @ .., _] if !keepdim => reshape(&kept, others),
        _ => Ok(kept),
    }
}
