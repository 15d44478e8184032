//! Fused optimisers with groups, learning-rate schedules, gradient accumulation, loss scaling, and runs that resume.
//!
//! Start at [`OptimizerConfig`].

// An optimiser is a `method`: its options and one formula, as in `sgd`, `adam`, `rmsprop` and `muon`. `base` has all
// that they share, with a `slot` for each weight, and `mismatch` compares them with their model. `state_file` and `run`
// save them.

mod accumulator;
mod adam;
mod adamw;
mod base;
mod build;
mod clip;
mod config;
mod finite;
mod groups;
mod method;
mod mismatch;
mod muon;
mod rmsprop;
mod run;
mod scaler;
mod schedule;
mod sgd;
mod slot;
mod state_file;

pub use accumulator::Accumulator;
pub use adam::{AdamOptions, AdamWOptions};
pub use adamw::AdamW;
pub use base::AnyOptimizer;
pub use candle_nn::{Optimizer, ParamsAdamW};
pub use config::{Algorithm, OptimizerConfig, ParamGroup};
pub use muon::{MuonOptions, MuonScaling};
pub use rmsprop::RMSpropOptions;
pub use run::Run;
pub use scaler::{GradScaler, GradScalerOptions};
pub use schedule::{
    AnnealStrategy, ConstantRateOptions, CosineAnnealingLROptions, CosineAnnealingWarmRestartsOptions, Curve,
    ExponentialLROptions, LinearLROptions, MultiStepLROptions, OneCycleLROptions, PlateauMode, PolynomialLROptions,
    ReduceLROnPlateauOptions, Schedule, StepLROptions, ThresholdMode,
};
pub use sgd::SGDOptions;
