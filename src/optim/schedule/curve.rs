//! Any of the schedulers, and a sequence of them.

use super::cosine::{CosineAnnealingLROptions, CosineAnnealingWarmRestartsOptions};
use super::cyclic::CyclicLROptions;
use super::decay::{
    ConstantLROptions, ConstantRateOptions, ExponentialLROptions, LinearLROptions, MultiStepLROptions,
    PolynomialLROptions, StepLROptions,
};
use super::lambda::LambdaLROptions;
use super::one_cycle::OneCycleLROptions;
use super::plateau::ReduceLROnPlateauOptions;
use super::rate::Rate;
use crate::config::{IgnoredArgument, Json, options, require, tagged};

const IGNORED_ARGUMENTS: &[IgnoredArgument] = &[
    IgnoredArgument { name: "last_epoch", only: Some(Json::Integer(-1)) },
    IgnoredArgument { name: "cycle_momentum", only: Some(Json::Bool(false)) },
    IgnoredArgument { name: "scale_fn", only: Some(Json::Null) },
    IgnoredArgument { name: "scale_mode", only: None },
    IgnoredArgument { name: "verbose", only: None },
    IgnoredArgument { name: "base_momentum", only: None },
    IgnoredArgument { name: "max_momentum", only: None },
];

tagged! {
    /// The options of any of the schedulers.
    Curve: Rate, "schedule", IGNORED_ARGUMENTS;
    Constant(ConstantRateOptions) = "constant",
    StepLR(StepLROptions) = "step_lr",
    MultiStepLR(MultiStepLROptions) = "multi_step_lr",
    ExponentialLR(ExponentialLROptions) = "exponential_lr",
    LinearLR(LinearLROptions) = "linear_lr",
    PolynomialLR(PolynomialLROptions) = "polynomial_lr",
    CosineAnnealingLR(CosineAnnealingLROptions) = "cosine_annealing_lr",
    CosineAnnealingWarmRestarts(CosineAnnealingWarmRestartsOptions) = "cosine_annealing_warm_restarts",
    OneCycleLR(OneCycleLROptions) = "one_cycle_lr",
    ReduceLROnPlateau(ReduceLROnPlateauOptions) = "reduce_lr_on_plateau",
    ConstantLR(ConstantLROptions) = "constant_lr",
    CyclicLR(CyclicLROptions) = "cyclic_lr",
    LambdaLR(LambdaLROptions) = "lambda_lr",
    SequentialLR(SequentialLROptions) = "sequential_lr",
}

options! {
    /// PyTorch's `SequentialLR`: one curve after another, each from its own step 0.
    SequentialLROptions(
        /// The curves. None may be `ReduceLROnPlateau`.
        schedulers: Vec<Curve> as impl Into<Vec<Curve>>,
        /// The steps at which the second curve and the later ones begin.
        milestones: Vec<usize> as impl Into<Vec<usize>>,
    ) {}
    check {
        let has_plateau = schedulers.iter().any(|curve| matches!(curve, Curve::ReduceLROnPlateau(_)));
        require!(!schedulers.is_empty() && !has_plateau, schedulers, "at least one, and none ReduceLROnPlateau");
        let later = schedulers.len() - 1;
        require!(milestones.len() == later && milestones.is_sorted(), milestones, "{later} steps, in order");
    }
}

impl Rate for SequentialLROptions {
    fn rate(&self, base: f64, step: usize) -> f64 {
        let passed = self.milestones.partition_point(|&milestone| milestone <= step);
        let start = self.milestones[..passed].last().unwrap_or(&0);
        self.schedulers[passed].inner().rate(base, step - start)
    }
}
