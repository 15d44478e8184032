//! Fused optimisers with groups, learning-rate schedules, gradient accumulation, loss scaling, and runs that resume.
//!
//! Start at [`OptimizerConfig`].

// An optimiser is a `method`: its options and one formula, as in `sgd`. `base` has all that they share, with a `slot`
// for each weight, and `mismatch` compares them with their model. `state_file` and `run` save them. `lbfgs` needs the
// loss itself, so it stands apart.

mod accumulator;
mod adafactor;
mod adagrad;
mod adam;
mod adamw;
mod adamw_8bit;
mod averaged;
mod base;
mod build;
mod clip;
mod config;
mod finite;
mod groups;
mod lbfgs;
mod lerp;
mod method;
mod mismatch;
mod muon;
mod nadam;
mod rmsprop;
mod run;
mod scaler;
mod schedule;
mod sgd;
mod slot;
mod state_file;

pub use accumulator::Accumulator;
pub use adafactor::AdafactorOptions;
pub use adagrad::{AdadeltaOptions, AdagradOptions};
pub use adam::{AdamOptions, AdamWOptions};
pub use adamw::AdamW;
pub use adamw_8bit::AdamW8bitOptions;
pub use averaged::{AveragedModel, AveragedModelOptions};
pub use base::AnyOptimizer;
pub use candle_nn::{Optimizer, ParamsAdamW};
pub use config::{Algorithm, OptimizerConfig, ParamGroup};
pub use lbfgs::{LBFGS, LBFGSOptions, LineSearch};
pub use muon::{MuonOptions, MuonScaling};
pub use nadam::{NAdamOptions, RAdamOptions};
pub use rmsprop::RMSpropOptions;
pub use run::Run;
pub use scaler::{GradScaler, GradScalerOptions};
pub use schedule::{
    AnnealStrategy, ConstantLROptions, ConstantRateOptions, CosineAnnealingLROptions,
    CosineAnnealingWarmRestartsOptions, Curve, CyclicLROptions, CyclicMode, ExponentialLROptions, LambdaLROptions,
    LinearLROptions, MultiStepLROptions, OneCycleLROptions, PlateauMode, PolynomialLROptions, ReduceLROnPlateauOptions,
    Schedule, SequentialLROptions, StepLROptions, ThresholdMode,
};
pub use sgd::SGDOptions;
