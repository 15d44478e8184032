//! Ctrl-C, and a scheduler's request to stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use candle_layers::parallel::World;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::INTERRUPTED;

pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// From now on the first signal is only noted. A second ends the process at once.
    pub fn watch() -> Result<Self> {
        let has_come = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            flag::register_conditional_shutdown(signal, INTERRUPTED.into(), has_come.clone())?;
            flag::register(signal, has_come.clone())?;
        }
        Ok(Self(has_come))
    }

    /// Whether any rank has had one, so that all stop at the same step.
    pub fn has_come(&self, world: &World) -> Result<bool> {
        let [count] = world.sum([f64::from(self.0.load(Ordering::Relaxed))])?;
        Ok(count > 0.0)
    }
}
