//! What PyTorch's schedulers don't have, and what ours refuse.

use anyhow::Result;
use candle_layers::optim::*;
use serde_json::{from_value, json};

use super::parse;
use crate::common::recipe::{Case, cases};
use crate::common::*;

fn rates(schedule: &Schedule, steps: usize) -> Vec<f64> {
    (0..steps).map(|step| schedule.learning_rate(2.0, step)).collect()
}

#[test]
fn a_warm_up_rises_to_the_first_rate_of_any_curve() -> Result<()> {
    assert_eq!(rates(&Schedule::default().warmup(2, 0.0)?, 4), [0.0, 1.0, 2.0, 2.0]);
    let floored = Schedule::new(ExponentialLROptions::new(0.5))?.min_factor(0.25)?.warmup(2, 0.5)?;
    assert_eq!(rates(&floored, 6), [1.0, 1.5, 2.0, 1.0, 0.5, 0.5]);

    let cycle =
        json!({"type": "OneCycleLR", "total_steps": 4, "pct_start": 0.5, "div_factor": 2, "final_div_factor": 4});
    let schedule = parse::<Schedule>(cycle).warmup(2, 0.0)?;
    check_close(&rates(&schedule, 6), &[0.0, 0.5, 1.0, 2.0, 1.125, 0.25], 1e-15, 0.0)?;
    check_close(&[schedule.learning_rate(2.0, 1000)], &[0.25], 1e-15, 0.0)
}

#[test]
fn every_schedule_round_trips_with_its_state_and_takes_any_step() -> Result<()> {
    for case in cases() {
        let Case::Schedule { options, .. } = case else { continue };
        let mut schedule: Schedule = parse(options.clone());
        [1.0, 2.0, f64::NAN, f64::NEG_INFINITY].into_iter().for_each(|metric| schedule.observe(metric));
        assert_eq!(serde_json::from_str::<Schedule>(&serde_json::to_string(&schedule)?)?, schedule);
        assert_eq!(schedule.restarted(), parse(options));
        assert!((0.0..=2.0).contains(&schedule.learning_rate(2.0, usize::MAX)), "{schedule:?}");
    }
    Ok(())
}

#[test]
fn a_users_function_gives_the_factor_and_is_not_saved() -> Result<()> {
    let schedule = Schedule::new(LambdaLROptions::new(|step| 1.0 / (step + 1) as f64))?;
    assert_eq!(rates(&schedule.clone().warmup(1, 0.0)?, 3), [0.0, 2.0, 1.0]);
    let (model, _) = super::lone_weight(&[0.0], candle_core::DType::F32)?;
    let mut optimiser = parse::<OptimizerConfig>(json!("SGD")).build(&model)?;
    optimiser.follow(&parse(serde_json::to_value(&schedule)?), 0);
    assert_refused(optimiser.step(&super::gradients_of(&model, 1.0)?), &["LambdaLR"]);
    Ok(())
}

#[test]
fn faults_are_named() {
    let refused = |json, phrases| assert_refused(from_value::<Schedule>(json), phrases);
    refused(json!("ChainedScheduler"), &["unknown schedule", "one_cycle_lr"]);
    refused(json!("CosineAnnealingLR"), &["T_max", "missing"]);
    refused(json!({"type": "StepLR", "step_size": 0}), &["step_size", "0"]);
    refused(json!({"type": "LinearLR", "last_epoch": 3}), &["last_epoch", "-1"]);
    refused(json!({"type": "OneCycleLR", "max_lr": 1, "epochs": 3}), &["total_steps", "steps_per_epoch"]);
    refused(json!({"type": "OneCycleLR", "total_steps": 9, "cycle_momentum": true}), &["cycle_momentum", "false"]);
    refused(json!({"type": "constant", "warmup_start_factor": 2}), &["warmup_start_factor", "2"]);
    refused(json!({"type": "LinearLR", "warmup": 2}), &["unknown field", "total_iters", "warmup_steps"]);
    assert_refused(Schedule::new(CosineAnnealingLROptions::new(0)), &["T_max"]);
}
