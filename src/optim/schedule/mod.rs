//! Learning rates over time.

#![allow(non_snake_case, reason = "PyTorch's names: T_max, T_0, T_mult")]

mod any;
mod cosine;
mod decay;
mod one_cycle;
mod plateau;
mod rate;

pub use any::{Curve, Schedule};
pub use cosine::{CosineAnnealingLROptions, CosineAnnealingWarmRestartsOptions};
pub use decay::{
    ConstantRateOptions, ExponentialLROptions, LinearLROptions, MultiStepLROptions, PolynomialLROptions, StepLROptions,
};
pub use one_cycle::{AnnealStrategy, OneCycleLROptions};
pub use plateau::{PlateauMode, ReduceLROnPlateauOptions, ThresholdMode};
