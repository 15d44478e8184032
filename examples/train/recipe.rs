//! An optimiser and a schedule, from a file or from a learning rate.

use std::path::Path;

use anyhow::{Context, Result};
use candle_layers::optim::{AdamWOptions, ExponentialLROptions, OptimizerConfig, Run, Schedule};
use serde::Deserialize;

use crate::common::read_text;

#[derive(Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Recipe {
    #[serde(alias = "optimizer")]
    pub optimiser: OptimizerConfig,
    #[serde(default, alias = "scheduler")]
    pub schedule: Schedule,
}

impl Recipe {
    pub fn read(path: &Path) -> Result<Self> {
        json5::from_str(&read_text(path)?).with_context(|| path.display().to_string())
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
