//! The processes of a job, and what they do together.

use std::cell::Cell;
use std::fmt;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use candle_core::{Device, Error, Result, Tensor, bail};

use super::agreement::{agree, describe};
use crate::backend::cast;
use crate::backend::collective::{self, Engine, Place, Ranks};
use crate::tensor::elements;

/// Ranks often fail with the same error. The other ranks wait this long, so that rank 0 reports it and ends the job
/// first.
const HEAD_START: Duration = Duration::from_secs(3);

/// Runs `work` as one rank of the job that `mpirun` or `srun` has started, or as the only one.
///
/// Call it once, before any tensor op, and return its error from `main`. A rank that fails, panics or is killed then
/// ends the whole job. Unless `RAYON_NUM_THREADS` is set, each rank gets its share of its machine's cores.
pub fn run<T, E: From<Error>>(work: impl FnOnce(&World) -> std::result::Result<T, E>) -> std::result::Result<T, E> {
    let engine = collective::start()?;
    let place = engine.as_ref().map_or(Place::ALONE, |engine| engine.place());
    let world = Rc::new(World { engine, place, blocked_by: Cell::new(None), shares_statistics: Cell::new(false) });
    let outcome = collective::among(world.clone(), || work(&world));
    let world = Rc::into_inner(world).expect("no op keeps it");
    let outcome = outcome.and_then(|result| {
        world.barrier("the end of its work", Vec::new(), 0.0)?;
        Ok(result)
    });
    // A rank that is alone keeps no other waiting.
    if let Some(engine) = world.engine.filter(|_| outcome.is_ok() || place.size == 1) {
        engine.finish()?;
    } else if place.rank != 0 {
        std::thread::sleep(HEAD_START);
    }
    outcome
}

/// This process's place in its job. [`run`] passes it to its closure.
///
/// All ranks must call [`sum`](Self::sum), [`on_rank_0`](Self::on_rank_0) and a [`Replica`](super::Replica)'s methods
/// in the same order. If they don't, each gets an error that says where they diverged.
pub struct World {
    engine: Option<Box<dyn Engine>>,
    place: Place,
    /// Why this rank can't communicate with the others now.
    blocked_by: Cell<Option<&'static str>>,
    /// Whether a `SyncBatchNorm` has trained, so that backward passes exchange tensors too.
    pub(super) shares_statistics: Cell<bool>,
}

impl World {
    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.place.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.place.size
    }

    /// This process's number among those on its machine, by which to choose a GPU.
    pub fn local_rank(&self) -> usize {
        self.place.local_rank
    }

    /// This rank's part of `0..count`. The parts differ in length by at most one, and the longer come first.
    pub fn share(&self, count: usize) -> Range<usize> {
        let start = |rank: usize| rank * (count / self.size()) + rank.min(count % self.size());
        start(self.rank())..start(self.rank() + 1)
    }

    /// Sums an array or a `Vec` over the ranks, element by element, and gives each rank the result.
    ///
    /// ```
    /// # candle_layers::parallel::run(|world| {
    /// # let (right, seen) = (30.0, 32.0);
    /// let [right, seen] = world.sum([right, seen])?;
    /// let accuracy = right / seen;
    /// # assert_eq!(accuracy, 0.9375);
    /// # Ok::<(), candle_core::Error>(())
    /// # }).unwrap();
    /// ```
    pub fn sum<T: AsMut<[f64]>>(&self, mut values: T) -> Result<T> {
        let own = values.as_mut();
        self.barrier("`sum`", vec![format!("{} values to sum", own.len())], 0.0)?;
        if let Some(peers) = self.peers() {
            let wait_for_sum = peers.start_sum(Tensor::new(&*own, &Device::Cpu)?)?;
            own.copy_from_slice(&elements::<f64>(&wait_for_sum()?)?);
        }
        Ok(values)
    }

    /// Runs `work`, such as a save, on rank 0 alone. The others wait for it and get `None`, or an error if it fails.
    ///
    /// As they are waiting, `work` can't [`sum`](Self::sum) with them or take a replica's step.
    pub fn on_rank_0<T, E: From<Error>>(
        &self,
        work: impl FnOnce() -> std::result::Result<T, E>,
    ) -> std::result::Result<Option<T>, E> {
        self.check_can_communicate("`on_rank_0`")?;
        self.blocked_by.set(Some("it is within `on_rank_0`, whose work the other ranks don't do"));
        let outcome = (self.rank() == 0).then(work).transpose();
        self.blocked_by.set(None);
        let failures = self.barrier("`on_rank_0`", Vec::new(), f64::from(outcome.is_err()));
        let result = outcome?;
        if failures? > 0.0 {
            return Err(Error::msg("parallel: rank 0 failed in `on_rank_0`").into());
        }
        Ok(result)
    }

    /// The connection to the other ranks, if there are any.
    pub(super) fn peers(&self) -> Option<&dyn Engine> {
        self.engine.as_deref().filter(|_| self.size() > 1)
    }

    /// Waits until all ranks have reached `call` with the same `facts`, and gives the sum of their `number`s.
    pub(super) fn barrier(&self, call: &str, mut facts: Vec<String>, number: f64) -> Result<f64> {
        self.check_can_communicate(call)?;
        let Some(peers) = self.peers() else { return Ok(number) };
        facts.insert(0, format!("reached {call}"));
        agree(peers, &facts, number)
    }

    /// A single rank checks too, so that a program's mistake shows before it is launched on many.
    pub(super) fn check_can_communicate(&self, call: &str) -> Result<()> {
        match self.blocked_by.get() {
            Some(blocked_by) => bail!("parallel: rank {} can't go on to {call}: {blocked_by}", self.rank()),
            None => Ok(()),
        }
    }

    /// Runs `exchange`, which sends several messages. If it fails, the others await one that will never come, so every
    /// later collective call on this rank fails.
    pub(super) fn poison_on_failure(&self, exchange: impl FnOnce() -> Result<()>) -> Result<()> {
        self.blocked_by.set(Some("it has failed while exchanging tensors"));
        exchange()?;
        self.blocked_by.set(None);
        Ok(())
    }
}

impl Ranks for World {
    fn count(&self) -> usize {
        self.size()
    }

    fn sum(&self, op: &str, values: &Tensor, number: f64) -> Result<(Tensor, f64)> {
        let own = cast(values, values.dtype())?.with_shape(values.elem_count()).into_tensor();
        let total = self.barrier(&format!("`{op}`"), vec![describe("statistics", "to sum", &own)], number)?;
        self.shares_statistics.set(true);
        let sums = match self.peers() {
            Some(peers) => peers.start_sum(own)?()?,
            None => own,
        };
        Ok((sums.reshape(values.shape())?, total))
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Place { rank, size, local_rank } = self.place;
        f.debug_struct("World").field("rank", &rank).field("size", &size).field("local_rank", &local_rank).finish()
    }
}
