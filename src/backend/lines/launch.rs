//! Hands a line kernel to its device's driver.

use candle_core::{DType, Layout, Result, Storage, Tensor, bail};

use super::job::{LineJob, Walk};
use crate::backend::basic::dense;
use crate::backend::cpu;
use crate::backend::dispatch::dispatch;
use crate::backend::geometry::{Geometry, Operand, Role, Slot};
#[cfg(feature = "gpu")]
use crate::backend::gpu::plan::{Dialect, Plan, Variant};
use crate::backend::runnable::Runnable;
use crate::tensor::{StorageMut, per_dim, read_storages};

/// The lines along `dim` of a shape that isn't empty.
#[derive(Clone, Copy)]
pub struct Lines<'a> {
    pub name: &'static str,
    pub dims: &'a [usize],
    pub dim: usize,
}

pub fn operand(slot: Slot, dtype: DType, layout: &Layout) -> Operand {
    let role = if matches!(slot, Slot::Read(_)) { Role::Input } else { Role::Output };
    Operand { role, slot, dtype, offset: layout.start_offset(), strides: per_dim(layout.stride()) }
}

/// `x`, or a copy of it if it is transposed. Walking that would cost a cache line for each element.
pub fn with_dense_rows(x: &Tensor) -> Result<Tensor> {
    let is_transposed = x.stride().last() > Some(&1) && x.dims().last() > Some(&1);
    if is_transposed && x.dtype().is_float() { dense(x, x.dtype()) } else { Ok(x.clone()) }
}

impl Lines<'_> {
    /// The `operands` are in the walk's order, and their slots number `read` and `written`.
    pub fn run(self, walk: Walk, operands: Vec<Operand>, read: &[&Tensor], written: &mut [StorageMut]) -> Result<()> {
        let device = read[0].device();
        if let Some(other) = read.iter().map(|tensor| tensor.device()).find(|other| !other.same_device(device)) {
            bail!("{}: the tensors are on two devices, {:?} and {:?}", self.name, device.location(), other.location())
        }
        let mut geometry = Geometry { dims: per_dim(self.dims), operands: operands.into() };
        geometry.simplify(Some(self.dim));
        let guards = read_storages(read);
        let storages = Vec::from_iter(guards.iter().map(|guard| &**guard));
        dispatch(&LineJob { name: self.name, walk, geometry }, device, &storages, written)
    }
}

impl Runnable for LineJob {
    fn name(&self) -> &'static str {
        self.name
    }

    fn run_on_cpu(&self, read: &[&Storage], written: &mut [StorageMut]) -> Result<()> {
        cpu::run_lines(self, read, written)
    }

    #[cfg(feature = "gpu")]
    fn plan(&self, dialect: Dialect) -> Result<Plan> {
        Plan::of_lines(self, dialect)
    }

    #[cfg(feature = "gpu")]
    fn source(&self, variant: &Variant) -> Result<String> {
        Ok(crate::backend::gpu::source::print_lines(self, variant))
    }
}
