//! PyTorch's losses, with fused backward passes. Each is a function, and a variant of [`Loss`].
//!
//! An input and its target are never broadcast against each other. Terms are scaled before they are summed, so a mean
//! doesn't overflow on the way.

// A loss's options implement `criterion`. Those of single elements share `pointwise`, and those of classes `targets`.

mod any;
mod binary_cross_entropy;
mod class_loss;
mod criterion;
mod cross_entropy;
mod distance;
mod kl_div;
mod linear_cross_entropy;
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
pub use distance::{
    HuberOptions, L1Options, MSEOptions, SmoothL1Options, huber_loss, huber_loss_with, l1_loss, l1_loss_with, mse_loss,
    mse_loss_with, smooth_l1_loss, smooth_l1_loss_with,
};
pub use kl_div::{KLDivOptions, kl_div, kl_div_with};
pub use linear_cross_entropy::{head_cross_entropy, linear_cross_entropy, linear_cross_entropy_with};
pub use nll::{NLLOptions, nll_loss, nll_loss_with};
pub use reduction::Reduction;
pub use weights::Weights;
