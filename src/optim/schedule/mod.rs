//! Learning rates over time.

#![allow(non_snake_case, reason = "PyTorch's names: T_max, T_0, T_mult")]

mod any;
mod cosine;
mod curve;
mod cyclic;
mod decay;
mod lambda;
mod one_cycle;
mod plateau;
mod rate;

pub use any::Schedule;
pub use cosine::{CosineAnnealingLROptions, CosineAnnealingWarmRestartsOptions};
pub use curve::{Curve, SequentialLROptions};
pub use cyclic::{CyclicLROptions, CyclicMode};
pub use decay::{
    ConstantLROptions, ConstantRateOptions, ExponentialLROptions, LinearLROptions, MultiStepLROptions,
    PolynomialLROptions, StepLROptions,
};
pub use lambda::LambdaLROptions;
pub use one_cycle::{AnnealStrategy, OneCycleLROptions};
pub use plateau::{PlateauMode, ReduceLROnPlateauOptions, ThresholdMode};
