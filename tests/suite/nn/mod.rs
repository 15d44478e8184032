//! `nn`, held to candle-nn's outputs and to finite differences, and what a ported model gets from the crate.

mod caches;
mod gradient_check;
mod optimisers;
mod parity;
mod trainable;

/// The same source, compiled for each. So it also holds the two to the same signatures.
#[allow(clippy::duplicate_mod)]
#[path = "."]
mod theirs {
    use candle_nn as nn;
    pub mod calls;
}

#[allow(clippy::duplicate_mod)]
#[path = "."]
mod ours {
    use candle_layers::nn;
    pub mod calls;
}
