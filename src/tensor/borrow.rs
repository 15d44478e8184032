//! Locks tensors' storage for writing.

use std::cell::Cell;
use std::mem::MaybeUninit;

use candle_core::{CpuStorage, CudaStorage, InplaceOp1, Layout, MetalStorage, Result, Tensor};

use super::bytes::bytes_of_mut;

/// Storage that a kernel may write.
pub enum StorageMut<'a> {
    Cpu(&'a mut [u8]),
    UnwrittenCpu(&'a mut [MaybeUninit<u8>]),
    Cuda(#[cfg_attr(not(feature = "cuda"), allow(dead_code))] &'a mut CudaStorage),
    Metal(#[cfg_attr(not(feature = "metal"), allow(dead_code))] &'a mut MetalStorage),
}

impl StorageMut<'_> {
    /// The start of a CPU buffer, and its length in bytes.
    pub fn host_bytes(&mut self) -> Option<(*mut u8, usize)> {
        match self {
            Self::Cpu(bytes) => Some((bytes.as_mut_ptr(), bytes.len())),
            Self::UnwrittenCpu(bytes) => Some((bytes.as_mut_ptr().cast(), bytes.len())),
            Self::Cuda(_) | Self::Metal(_) => None,
        }
    }
}

/// Calls `run` with the storages of `tensors`, which must all differ, and then `held`.
/// candle lends mutable storage only to an in-place op, so this nests one op for each tensor.
pub fn with_storages_mut(
    tensors: &[&Tensor],
    held: Vec<StorageMut>,
    run: &dyn Fn(&mut [StorageMut]) -> Result<()>,
) -> Result<()> {
    match tensors.split_last() {
        Some((last, rest)) => last.inplace_op1(&Borrow { rest, held: Cell::new(held), run }),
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
        held.insert(0, storage);
        with_storages_mut(self.rest, held, self.run)
    }
}

impl InplaceOp1 for Borrow<'_, '_> {
    fn name(&self) -> &'static str {
        "in-place kernel"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
        self.proceed(StorageMut::Cpu(bytes_of_mut(storage)?))
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, _: &Layout) -> Result<()> {
        self.proceed(StorageMut::Cuda(storage))
    }

    fn metal_fwd(&self, storage: &mut MetalStorage, _: &Layout) -> Result<()> {
        self.proceed(StorageMut::Metal(storage))
    }
}
