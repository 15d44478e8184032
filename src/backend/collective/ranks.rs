//! How an op reaches the other ranks of its thread's job, as `SyncBatchNorm` must.

use std::cell::Cell;
use std::rc::Rc;

use candle_core::{Result, Tensor, bail};

use super::start::launched_ranks;
use crate::tensor::{visit_value, with_value};

thread_local!(static RANKS: Cell<Option<Rc<dyn Ranks>>> = const { Cell::new(None) });

pub trait Ranks {
    fn count(&self) -> usize;

    /// The sums over the ranks of `values`, in f32 or f64, and of `number`. All must have reached `op` with one shape.
    fn sum(&self, op: &str, values: &Tensor, number: f64) -> Result<(Tensor, f64)>;
}

/// Runs `work`, whose ops on this thread find `ranks`.
pub fn among<T>(ranks: Rc<dyn Ranks>, work: impl FnOnce() -> T) -> T {
    with_value(&RANKS, Some(ranks), work).0
}

/// `None` if this process is alone. `op` is the one that asks.
pub fn other_ranks(op: &str) -> Result<Option<Rc<dyn Ranks>>> {
    match visit_value(&RANKS, |ranks| ranks.clone()) {
        Some(ranks) => Ok(Some(ranks).filter(|ranks| ranks.count() > 1)),
        None if launched_ranks() > 1 => {
            bail!("{op}: to reach the other ranks, it must train within `parallel::run`, on that thread")
        }
        None => Ok(None),
    }
}
