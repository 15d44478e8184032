//! A GPU that is acted out on CPU tensors: by the emulator, or by a rehearsal that only compiles.

use std::cell::Cell;
use std::rc::Rc;

use candle_core::{DType, Device, Result, Storage, Tensor, WithDType, bail};

use super::plan::{Dialect, Plan};
use crate::backend::job::Job;
use crate::backend::kernel::Kernel;
use crate::tensor::{StorageMut, with_value};

/// Takes a driver's place.
pub trait StandIn {
    fn dialect(&self) -> Dialect;

    fn run(&self, job: &Job, kernel: &Kernel, plan: Plan, read: &[&Storage], written: &mut [StorageMut]) -> Result<()>;
}

thread_local!(static CURRENT: Cell<Option<Rc<dyn StandIn>>> = const { Cell::new(None) });

/// Runs `work` with this thread's CPU tensors taking a GPU's steps, and its launches going to `stand_in`.
pub fn with_stand_in<T>(stand_in: Rc<dyn StandIn>, work: impl FnOnce() -> T) -> T {
    stand_in.dialect().backend().act_out(|| with_value(&CURRENT, Some(stand_in), work).0)
}

pub fn run(job: &Job, kernel: &Kernel, read: &[&Storage], written: &mut [StorageMut]) -> Result<()> {
    let Some(stand_in) = CURRENT.take() else { bail!("{}: nothing stands in for the GPU", job.name) };
    CURRENT.set(Some(stand_in.clone()));
    let plan = Plan::new(job, &kernel.gpu, stand_in.dialect())?;
    stand_in.run(job, kernel, plan, read, written)
}

/// `a · b` as candle's GPU libraries may compute it: summed in f32 or f64, and rounded once. They don't state their
/// order, so this takes the worst, one term after another.
pub fn product(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let sums = if a.dtype() == DType::F64 { in_order::<f64>(a, b) } else { in_order::<f32>(a, b) };
    sums?.to_dtype(a.dtype())
}

#[allow(clippy::disallowed_methods, reason = "this is the GPU's own work, and no readback")]
fn in_order<T: WithDType>(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let rows = a.to_dtype(T::DTYPE)?.to_vec2::<T>()?;
    let columns = b.t()?.to_dtype(T::DTYPE)?.to_vec2::<T>()?;
    let dot = |row: &[T], column: &[T]| row.iter().zip(column).fold(T::zero(), |sum, (&a, &b)| sum + a * b);
    let sums = rows.iter().flat_map(|row| columns.iter().map(|column| dot(row, column)));
    Tensor::from_iter(sums, &Device::Cpu)?.reshape((rows.len(), columns.len()))
}
