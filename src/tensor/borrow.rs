//! Locks tensors' storage for writing.

use std::cell::Cell;

use candle_core::{CpuStorage, CudaStorage, InplaceOp1, Layout, MetalStorage, Result, Storage, Tensor};

use super::fresh::Fresh;

/// Storage that a kernel may write.
pub enum StorageMut<'a> {
    Cpu(&'a mut CpuStorage),
    Cuda(#[cfg_attr(not(feature = "cuda"), expect(dead_code))] &'a mut CudaStorage),
    Metal(#[cfg_attr(not(feature = "metal"), expect(dead_code))] &'a mut MetalStorage),
}

impl<'a> From<&'a mut Fresh> for StorageMut<'a> {
    fn from(fresh: &'a mut Fresh) -> Self {
        match &mut fresh.storage {
            Storage::Cpu(storage) => Self::Cpu(storage),
            Storage::Cuda(storage) => Self::Cuda(storage),
            Storage::Metal(storage) => Self::Metal(storage),
        }
    }
}

/// Calls `run` with `held` and then the storages of `tensors`, which must all differ.
/// candle lends mutable storage only to an in-place op, so this nests one op for each tensor.
pub fn with_storages_mut(
    tensors: &[&Tensor],
    held: Vec<StorageMut>,
    run: &dyn Fn(&mut [StorageMut]) -> Result<()>,
) -> Result<()> {
    match tensors.split_first() {
        Some((first, rest)) => first.inplace_op1(&Borrow { rest, held: Cell::new(held), run }),
        None => run(&mut { held }),
    }
}

struct Borrow<'a, 'b> {
    rest: &'a [&'a Tensor],
    held: Cell<Vec<StorageMut<'b>>>,
    run: &'a dyn Fn(&mut [StorageMut]) -> Result<()>,
}

impl Borrow<'_, '_> {
    fn proceed(&self, storage: StorageMut) -> Result<()> {
        let mut held: Vec<StorageMut> = self.held.take();
        held.push(storage);
        with_storages_mut(self.rest, held, self.run)
    }
}

impl InplaceOp1 for Borrow<'_, '_> {
    fn name(&self) -> &'static str {
        "in-place kernel"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
        self.proceed(StorageMut::Cpu(storage))
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, _: &Layout) -> Result<()> {
        self.proceed(StorageMut::Cuda(storage))
    }

    fn metal_fwd(&self, storage: &mut MetalStorage, _: &Layout) -> Result<()> {
        self.proceed(StorageMut::Metal(storage))
    }
}
