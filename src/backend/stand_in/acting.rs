//! Sends a thread's launches to what stands in for the GPU.

use std::cell::Cell;
use std::rc::Rc;

use candle_core::{Result, Storage, bail};

use crate::backend::gpu::plan::{Dialect, Plan};
use crate::backend::work::Work;
use crate::tensor::{StorageMut, with_value};

/// Takes a driver's place.
pub trait StandIn {
    fn dialect(&self) -> Dialect;

    fn run(&self, work: &dyn Work, plan: Plan, read: &[&Storage], written: &mut [StorageMut]) -> Result<()>;
}

thread_local!(static CURRENT: Cell<Option<Rc<dyn StandIn>>> = const { Cell::new(None) });

/// Runs `work` with this thread's CPU tensors taking a GPU's steps, and its launches going to `stand_in`.
pub fn with_stand_in<T>(stand_in: Rc<dyn StandIn>, work: impl FnOnce() -> T) -> T {
    stand_in.dialect().backend().act_out(|| with_value(&CURRENT, Some(stand_in), work).0)
}

pub fn run(work: &dyn Work, read: &[&Storage], written: &mut [StorageMut]) -> Result<()> {
    let Some(stand_in) = CURRENT.take() else { bail!("{}: nothing stands in for the GPU", work.name()) };
    CURRENT.set(Some(stand_in.clone()));
    let plan = work.plan(stand_in.dialect())?;
    stand_in.run(work, plan, read, written)
}
