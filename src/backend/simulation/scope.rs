//! Sends a thread's launches to a simulator.

use std::cell::Cell;
use std::rc::Rc;

use candle_core::{Result, Storage, bail};

use crate::backend::gpu::plan::{Dialect, Plan};
use crate::backend::runnable::Runnable;
use crate::tensor::{StorageMut, visit_value, with_value};

/// Takes the place of a GPU's driver.
pub trait Simulator {
    /// The kind of GPU that it simulates.
    fn dialect(&self) -> Dialect;

    /// Runs a launch that has been planned for that GPU. The buffers are on the CPU.
    fn run(&self, call: &dyn Runnable, plan: Plan, read: &[&Storage], written: &mut [StorageMut]) -> Result<()>;
}

thread_local!(static CURRENT: Cell<Option<Rc<dyn Simulator>>> = const { Cell::new(None) });

/// Runs `work` with this thread's CPU tensors taking a GPU's code paths, and its launches going to `simulator`.
pub fn simulate<T>(simulator: Rc<dyn Simulator>, work: impl FnOnce() -> T) -> T {
    simulator.dialect().backend().for_cpu_tensors(|| with_value(&CURRENT, Some(simulator), work).0)
}

/// Plans a launch, and hands it to this thread's simulator.
pub fn run(call: &dyn Runnable, read: &[&Storage], written: &mut [StorageMut]) -> Result<()> {
    let Some(simulator) = visit_value(&CURRENT, |current| current.clone()) else {
        bail!("{}: no GPU is being simulated", call.name())
    };
    let plan = call.plan(simulator.dialect())?;
    simulator.run(call, plan, read, written)
}
