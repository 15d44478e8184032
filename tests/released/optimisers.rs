//! Optimisers from a config, schedules, `GradScaler` and `Run`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use candle_core::Result;
use candle_layers::optim::{
    Accumulator, AdamOptions, AdamW, AdamWOptions, Algorithm, AnyOptimizer, ConstantRateOptions,
    CosineAnnealingLROptions, CosineAnnealingWarmRestartsOptions, Curve, ExponentialLROptions, GradScaler,
    GradScalerOptions, LinearLROptions, MultiStepLROptions, MuonOptions, OneCycleLROptions, Optimizer, OptimizerConfig,
    ParamGroup, PolynomialLROptions, RMSpropOptions, ReduceLROnPlateauOptions, Run, SGDOptions, Schedule,
    StepLROptions,
};
use candle_layers::{Generator, Layer, Linear, defer_checks};

use crate::check::{Folder, close, matrix, near, reads_as, shareable, variable, vector};
use crate::making::{line, output, variant};

/// A row is an algorithm, and the weight (1, 2) after one step with the gradient (3, −4).
macro_rules! algorithms {
    ($($name:ident, $options:expr => $expected:expr;)*) => {$(
        let layer = Linear::new(variable(matrix([[1.0, 2.0]])), None);
        let config = OptimizerConfig::new(variant!(Algorithm, $name, stringify!($name), $options));
        AnyOptimizer::new(layer.trainable_variables(), config)?.backward_step(&output(&layer, [3.0, -4.0])?)?;
        close(layer.weight(), &$expected);
    )*};
}

/// A row is a curve, and its rate at step 3 for a base rate of 1.
macro_rules! curves {
    ($($name:ident, $options:expr => $expected:expr;)*) => {$(
        let schedule = Schedule::new($options)?;
        assert_eq!(schedule.curve(), &variant!(Curve, $name, stringify!($name), $options));
        near(schedule.learning_rate(1.0, 3), $expected, 1e-12);
    )*};
}

fn halving() -> Result<Schedule> {
    Schedule::new(ExponentialLROptions::new(0.5))
}

pub fn run(folder: &Folder) -> Result<()> {
    algorithms()?;
    groups(folder)?;
    curves()?;
    schedules()?;
    scaling()?;
    resuming(folder)
}

/// Adam first moves by the gradient's sign, and RMSprop by that over `√(1 − alpha)`. With these coefficients, Muon
/// moves by the gradient over its norm.
fn algorithms() -> Result<()> {
    algorithms! {
        SGD, SGDOptions::default().lr(0.5) => [-0.5, 4.0];
        Adam, AdamOptions::default().lr(0.5).eps(0.0) => [0.5, 2.5];
        AdamW, AdamWOptions::default().lr(0.5).eps(0.0).weight_decay(1.0) => [0.0, 1.5];
        RMSprop, RMSpropOptions::default().lr(0.5).eps(0.0).alpha(0.75) => [0.0, 3.0];
        Muon, MuonOptions::default().lr(1.0).weight_decay(0.0).ns_coefficients([1.0, 0.0, 0.0]) => [0.4, 2.8];
    }
    Ok(())
}

fn groups(folder: &Folder) -> Result<()> {
    let sgd = |lr: f64| SGDOptions::default().lr(lr).momentum(0.5).weight_decay(1.0);
    let config = OptimizerConfig::new(sgd(0.5)).group(["bias"], sgd(0.25)).decay_biases_and_norms(false);
    let json = serde_json::json!({
        "type": "SGD", "lr": 0.5, "momentum": 0.5, "weight_decay": 1, "decay_biases_and_norms": false,
        "groups": [{"params": ["bias"], "lr": 0.25}]
    });
    reads_as!(json, config.clone());
    let ParamGroup { params, algorithm, .. } = &config.groups[0];
    assert_eq!(*params, ["bias"]);
    assert_eq!([&config.algorithm, algorithm], [&Algorithm::SGD(sgd(0.5)), &Algorithm::SGD(sgd(0.25))]);
    assert!(!config.decay_biases_and_norms);

    // The weight only decays, and the bias only descends.
    let (layer, path) = (line(), folder.join("groups.safetensors"));
    let mut optimiser: AnyOptimizer = config.build(&layer)?;
    optimiser.step(&output(&layer, [0.0, 0.0])?.backward()?)?;
    close(layer.weight(), &[0.5, 1.0]);
    close(layer.bias().unwrap(), &[4.75]);
    assert_eq!(optimiser.config(), &config);
    shareable(&optimiser);

    optimiser.follow(&halving()?, 1);
    assert_eq!(config.rebuild(&layer, &optimiser)?.learning_rates(), [0.25, 0.125]);
    optimiser.save(&layer, &path)?;
    optimiser.set_learning_rate(2.0);
    assert_eq!(optimiser.learning_rates(), [2.0, 1.0]);
    optimiser.load(&layer, &path)?;
    assert_eq!(optimiser.learning_rate(), 0.25);

    // These weights are not those that the state was saved beside.
    let other = line();
    assert!(config.build(&other)?.load(&other, &path).is_err());
    config.build(&other)?.load_unpaired(&other, &path)?;
    AdamW::new_lr(layer.trainable_variables(), 0.5)?.save(&layer, &path)?;
    let mut adamw = AdamW::new_lr(other.trainable_variables(), 1.0)?;
    adamw.load_unpaired(&other, path)?;
    assert_eq!(adamw.learning_rate(), 0.5);
    Ok(())
}

fn curves() -> Result<()> {
    curves! {
        Constant, ConstantRateOptions::default() => 1.0;
        StepLR, StepLROptions::new(2).gamma(0.5) => 0.5;
        MultiStepLR, MultiStepLROptions::new([1, 3, 4]).gamma(0.5) => 0.25;
        ExponentialLR, ExponentialLROptions::new(0.5) => 0.125;
        LinearLR, LinearLROptions::default().start_factor(0.25).total_iters(6) => 0.625;
        PolynomialLR, PolynomialLROptions::default().total_iters(6).power(2.0) => 0.25;
        CosineAnnealingLR, CosineAnnealingLROptions::new(9) => 0.75;
        CosineAnnealingWarmRestarts, CosineAnnealingWarmRestartsOptions::new(2) => 0.5;
        OneCycleLR, OneCycleLROptions::default().max_lr(2.0).total_steps(8).pct_start(0.5) => 2.0;
        ReduceLROnPlateau, ReduceLROnPlateauOptions::default() => 1.0;
    }
    Ok(())
}

fn schedules() -> Result<()> {
    reads_as!("constant", Schedule::default());
    let warm = halving()?.warmup(2, 0.5)?.min_factor(0.25)?;
    close(&vector(&[0, 1, 2, 3, 9].map(|step| warm.learning_rate(1.0, step))), &[0.5, 0.75, 1.0, 0.5, 0.25]);
    let json = serde_json::json!({
        "type": "ExponentialLR", "gamma": 0.5, "warmup_steps": 2, "warmup_start_factor": 0.5, "min_factor": 0.25
    });
    reads_as!(json, warm);

    let mut plateau = Schedule::new(ReduceLROnPlateauOptions::default().factor(0.5).patience(0))?;
    plateau.observe(1.0);
    plateau.observe(1.0);
    assert_eq!((plateau.learning_rate(1.0, 0), plateau.restarted().learning_rate(1.0, 0)), (0.5, 1.0));
    Ok(())
}

/// The gradients (2, −2) and 1 have the norm 3.
fn scaling() -> Result<()> {
    let (layer, options) = (line(), GradScalerOptions::default().init_scale(4.0).growth_interval(1));
    let (mut scaler, mut gradients) = (GradScaler::new(options.clone())?, Accumulator::new(&layer));
    gradients.backward(&scaler.scale(&output(&layer, [2.0, -2.0])?)?)?;
    near(gradients.norm()?, 12.0, 1e-10);
    assert!(scaler.unscale(&mut gradients)?);
    assert_eq!((scaler.options(), scaler.current_scale()), (&options, 8.0));
    reads_as!({"init_scale": 4, "growth_interval": 1, "scale": 8, "steps": 0}, scaler);

    gradients.scale(2.0)?;
    close(&defer_checks(|| gradients.clip_norm_on_device(1.0))?, &[6.0]);
    near(gradients.norm()?, 1.0, 1e-5);
    Ok(())
}

fn resuming(folder: &Folder) -> Result<()> {
    let (layer, path) = (line(), folder.join("run"));
    let optimiser = OptimizerConfig::new(SGDOptions::default().lr(1.0).momentum(0.5)).build(&layer)?;
    let mut run = Run::new(optimiser, halving()?, Generator::new(7));
    run.optimiser.backward_step(&output(&layer, [4.0, 0.0])?)?;
    run.advance();
    run.metadata.insert("epoch".to_owned(), "3".to_owned());
    assert!(!Run::exists(&path));
    let set_aside: Option<PathBuf> = run.save(&layer, &path)?;
    assert!(set_aside.is_none() && Run::exists(&path));

    let mut restored = line();
    let Run { mut optimiser, schedule, scaler, mut generator, step, metadata, .. } = Run::resume(&mut restored, path)?;
    assert_eq!((schedule, scaler, step), (halving()?, GradScaler::default(), 1usize));
    assert_eq!(generator.permutation(8), Generator::new(7).permutation(8));
    assert_eq!(metadata, BTreeMap::from([("epoch".to_owned(), "3".to_owned())]));

    // From −3, half of the velocity of 4 goes on, at half the rate.
    optimiser.backward_step(&output(&restored, [0.0, 0.0])?)?;
    close(restored.weight(), &[-4.0, 2.0]);
    Ok(())
}
