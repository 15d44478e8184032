//! Compiles the kernels that some work would launch, and runs nothing on the GPU.

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;

use candle_core::{Result, Storage};

use super::acting::{StandIn, with_stand_in};
use crate::backend::gpu::plan::{Dialect, Plan, Variant};
use crate::backend::work::Work;
use crate::tensor::{StorageMut, tally};

struct Rehearsal<C> {
    dialect: Dialect,
    compile: C,
    seen: RefCell<HashSet<Variant>>,
    outcomes: RefCell<Vec<Result<()>>>,
}

impl<C: Fn(&dyn Work, &Variant) -> Result<()>> StandIn for Rehearsal<C> {
    fn dialect(&self) -> Dialect {
        self.dialect
    }

    fn run(&self, work: &dyn Work, plan: Plan, read: &[&Storage], written: &mut [StorageMut]) -> Result<()> {
        if self.seen.borrow_mut().insert(plan.variant.clone()) {
            self.outcomes.borrow_mut().push((self.compile)(work, &plan.variant));
        }
        // The plan has been counted, so the CPU's count is dropped.
        tally(|| work.run_on_cpu(read, written)).0
    }
}

/// Runs `work`, whose tensors are on the CPU, and gives the outcome of compiling each kernel that it asks for.
pub fn rehearse(
    dialect: Dialect,
    compile: impl Fn(&dyn Work, &Variant) -> Result<()> + 'static,
    work: impl FnOnce(),
) -> Vec<Result<()>> {
    let rehearsal = Rc::new(Rehearsal { dialect, compile, seen: RefCell::default(), outcomes: RefCell::default() });
    with_stand_in(rehearsal.clone(), work);
    rehearsal.outcomes.take()
}
