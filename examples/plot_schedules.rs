//! Draws each schedule for `docs/optimisers.md`.

mod common;

use anyhow::Result;
use candle_layers::optim::Schedule;
use common::plot::{self, Panel};
use serde_json::{Value, json};

const STEPS: usize = 100;

/// The rate over the base rate, alone and after a warm-up. The metric stops improving at step 30.
fn panel(config: Value) -> Result<Panel> {
    let title = config["type"].as_str().unwrap_or_default().to_owned();
    let line = |name: &str, warmup_steps| -> Result<_> {
        let mut schedule = serde_json::from_value::<Schedule>(config.clone())?.warmup(warmup_steps, 0.0)?;
        let mut points = Vec::new();
        for step in 0..STEPS {
            points.push((step as f64, schedule.learning_rate(1.0, step)));
            schedule.observe(30usize.saturating_sub(step) as f64);
        }
        Ok((name.to_owned(), points))
    };
    Ok(Panel { title, axes: ["", ""], lines: vec![line("after a warm-up", 10)?, line("alone", 0)?] })
}

fn main() -> Result<()> {
    let configs = [
        json!({"type": "ExponentialLR", "gamma": 0.93}),
        json!({"type": "StepLR", "step_size": 25, "gamma": 0.5}),
        json!({"type": "MultiStepLR", "milestones": [50, 75]}),
        json!({"type": "LinearLR", "start_factor": 1, "end_factor": 0.1, "total_iters": 80}),
        json!({"type": "PolynomialLR", "total_iters": 90, "power": 2}),
        json!({"type": "CosineAnnealingLR", "T_max": STEPS}),
        json!({"type": "CosineAnnealingWarmRestarts", "T_0": 15, "T_mult": 2}),
        json!({"type": "OneCycleLR", "total_steps": STEPS}),
        json!({"type": "CyclicLR", "base_lr": 0.1, "max_lr": 1, "step_size_up": 15, "mode": "triangular2"}),
        json!({"type": "ConstantLR", "total_iters": 40}),
        json!({"type": "SequentialLR", "schedulers": ["constant", {"type": "StepLR", "step_size": 20, "gamma": 0.5}], "milestones": [30]}),
        json!({"type": "ReduceLROnPlateau", "factor": 0.5, "patience": 15}),
    ];
    let panels: Vec<Panel> = configs.into_iter().map(panel).collect::<Result<_>>()?;
    plot::draw("docs/images/schedules.svg", &panels, 3, (300, 190))
}
