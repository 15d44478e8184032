//! PyTorch's losses. Each is a function, and a variant of [`Loss`].
//!
//! An input and its target are never broadcast against each other.

// A loss's options implement `criterion`. The fused ones of single elements share `pointwise`, and those of classes
// `targets`. `likelihood`, `margin` and `metric` are composed of tensor functions.

mod any;
mod binary_cross_entropy;
mod class_loss;
mod criterion;
mod cross_entropy;
mod ctc;
mod distance;
mod kl_div;
mod likelihood;
mod linear_cross_entropy;
mod margin;
mod metric;
mod nll;
mod pointwise;
mod reduction;
mod soft_targets;
mod targets;
mod weights;

pub use any::Loss;
pub use binary_cross_entropy::{
    BCEOptions, BCEWithLogitsOptions, binary_cross_entropy, binary_cross_entropy_with,
    binary_cross_entropy_with_logits, binary_cross_entropy_with_logits_with,
};
pub use class_loss::CrossEntropyOptions;
pub use cross_entropy::{cross_entropy, cross_entropy_with};
pub use ctc::{CTCOptions, ctc_loss, ctc_loss_with};
pub use distance::{
    HuberOptions, L1Options, MSEOptions, SmoothL1Options, huber_loss, huber_loss_with, l1_loss, l1_loss_with, mse_loss,
    mse_loss_with, smooth_l1_loss, smooth_l1_loss_with,
};
pub use kl_div::{KLDivOptions, kl_div, kl_div_with};
pub use likelihood::{
    GaussianNLLOptions, PoissonNLLOptions, gaussian_nll_loss, gaussian_nll_loss_with, poisson_nll_loss,
    poisson_nll_loss_with,
};
pub use linear_cross_entropy::{
    head_cross_entropy, head_cross_entropy_with, linear_cross_entropy, linear_cross_entropy_with,
};
pub use margin::{
    HingeEmbeddingOptions, MarginRankingOptions, MultiMarginOptions, hinge_embedding_loss, hinge_embedding_loss_with,
    margin_ranking_loss, margin_ranking_loss_with, multi_margin_loss, multi_margin_loss_with,
};
pub use metric::{
    CosineEmbeddingOptions, TripletMarginOptions, cosine_embedding_loss, cosine_embedding_loss_with,
    triplet_margin_loss, triplet_margin_loss_with,
};
pub use nll::{NLLOptions, nll_loss, nll_loss_with};
pub use reduction::Reduction;
pub use weights::Weights;
