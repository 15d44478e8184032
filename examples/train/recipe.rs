//! An optimiser and a schedule, from a file or from a learning rate.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use candle_layers::optim::{AdamWOptions, ExponentialLROptions, OptimizerConfig, Run, Schedule};
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::common::read_text;

#[derive(Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Recipe {
    #[serde(alias = "optimizer", deserialize_with = "optimiser")]
    pub optimiser: OptimizerConfig,
    #[serde(default, alias = "scheduler", alias = "lr_scheduler", deserialize_with = "schedule")]
    pub schedule: Schedule,
}

fn optimiser<'de, D: Deserializer<'de>>(json: D) -> Result<OptimizerConfig, D::Error> {
    OptimizerConfig::deserialize(json).map_err(|cause| D::Error::custom(format!("optimiser: {cause}")))
}

fn schedule<'de, D: Deserializer<'de>>(json: D) -> Result<Schedule, D::Error> {
    let schedule = Option::deserialize(json).map_err(|cause| D::Error::custom(format!("schedule: {cause}")))?;
    Ok(schedule.unwrap_or_default())
}

impl Recipe {
    pub fn read(path: &Path) -> Result<Self> {
        // json5 gives that place for any fault in a value.
        let placeless =
            |cause: json5::Error| anyhow!(cause.to_string().trim_end_matches(" at line 1 column 1").to_owned());
        json5::from_str(&read_text(path)?).map_err(placeless).with_context(|| path.display().to_string())
    }

    /// The rate depends on the epoch alone, so a resumed run may be longer than was first planned.
    pub fn with_rate(lr: f64) -> Result<Self> {
        let schedule = Schedule::new(ExponentialLROptions::new(0.93))?.min_factor(0.01)?;
        Ok(Self { optimiser: OptimizerConfig::new(AdamWOptions::default().lr(lr)), schedule })
    }

    pub fn of(run: &Run) -> Self {
        Self { optimiser: run.optimiser.config().clone(), schedule: run.schedule.restarted() }
    }
}
