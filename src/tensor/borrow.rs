//! Locks tensors' storage, for reading and for writing.

use std::cell::Cell;
use std::mem::MaybeUninit;

use candle_core::{CpuStorage, CudaStorage, InplaceOp1, Layout, MetalStorage, Result, StorageRef, Tensor, bail};
use smallvec::SmallVec;

use super::bytes::{byte_range, bytes_of_mut};
use super::version::Write;

/// The storage of each tensor, locked for reading. Take all that a kernel reads in one call.
///
/// Two of the tensors may share a storage. If a writer asked for it between two plain locks, the second would wait for
/// the writer, and the writer for the first. So all but the first lock go ahead of waiting writers.
#[inline]
pub fn read_storages<'a>(tensors: &[&'a Tensor]) -> SmallVec<[StorageRef<'a>; 8]> {
    let mut guards = SmallVec::new();
    let Some((first, rest)) = tensors.split_first() else { return guards };
    // candle shows a lock only through a guard, so these are found while nothing is held.
    let mut locks = SmallVec::<[_; 8]>::new();
    rest.iter().for_each(|tensor| locks.push(StorageRef::rwlock(&tensor.storage_and_layout().0)));
    guards.push(first.storage_and_layout().0);
    locks.iter().for_each(|lock| guards.push(lock.read_recursive()));
    guards
}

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

/// Calls `run` with the storages of `tensors`, which must all differ, and then `held`. It moves their versions.
/// candle lends mutable storage only to an in-place op, so this nests one op for each tensor.
pub fn with_storages_mut(
    tensors: &[&Tensor],
    held: Vec<StorageMut>,
    run: &dyn Fn(&mut [StorageMut]) -> Result<()>,
) -> Result<()> {
    match tensors.split_last() {
        Some((last, rest)) => last.inplace_op1(&Borrow { write: Write::to(last), rest, held: Cell::new(held), run }),
        None => run(&mut { held }),
    }
}

/// Lends the bytes of a contiguous CPU tensor, to be overwritten.
pub fn with_bytes_mut(tensor: &Tensor, fill: impl Fn(&mut [u8]) -> Result<()>) -> Result<()> {
    if tensor.elem_count() == 0 {
        return Ok(());
    }
    let range = byte_range(tensor.layout(), tensor.dtype())?;
    with_storages_mut(&[tensor], Vec::new(), &|storages| {
        let [StorageMut::Cpu(bytes)] = storages else { bail!("the tensor is not on the CPU") };
        match bytes.get_mut(range.clone()) {
            Some(bytes) => fill(bytes),
            None => bail!("the tensor's shape reaches past its stored elements"),
        }
    })
}

struct Borrow<'a, 'b> {
    write: Write,
    rest: &'a [&'a Tensor],
    held: Cell<Vec<StorageMut<'b>>>,
    run: &'a dyn Fn(&mut [StorageMut]) -> Result<()>,
}

impl Borrow<'_, '_> {
    fn proceed(&self, storage: StorageMut) -> Result<()> {
        self.write.record();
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
