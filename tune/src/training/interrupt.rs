//! Ctrl-C, and a scheduler's request to stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use candle_layers::parallel::World;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::INTERRUPTED;
use crate::console::Console;

pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// From now on the first signal is only noted. A second ends the process at once.
    pub fn watch(console: &Console) -> Result<Self> {
        let has_come = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            flag::register_conditional_shutdown(signal, INTERRUPTED.into(), has_come.clone())?;
            flag::register(signal, has_come.clone())?;
        }
        let interrupt = Self(has_come.clone());
        // A step may take minutes, and a user who hears nothing presses again.
        let console = console.clone();
        thread::spawn(move || {
            while !has_come.load(Ordering::Relaxed) {
                thread::sleep(Duration::from_millis(100));
            }
            console.note("saving after this step; Ctrl-C again quits without saving");
        });
        Ok(interrupt)
    }

    /// Whether any rank has had one, so that all stop at the same step.
    pub fn has_come(&self, world: &World) -> Result<bool> {
        let [count] = world.sum([f64::from(self.0.load(Ordering::Relaxed))])?;
        Ok(count > 0.0)
    }
}
