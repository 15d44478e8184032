//! Allocating and locking candle's storage, on any device.

use std::cell::Cell;

use candle_core::backend::BackendDevice;
use candle_core::cpu_backend::CpuDevice;
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, CudaStorage, DType, Device, InplaceOp1, Layout, MetalStorage};
use candle_core::{Result, Shape, Storage, Tensor, Var, bail};

use super::cpu;

/// A kernel's contiguous output, not yet a tensor, so that it can still become a node of the graph.
pub struct Fresh {
    pub(super) storage: Storage,
    pub(super) shape: Shape,
}

impl Fresh {
    /// # Safety
    /// Every element must be written before it is read.
    pub(super) unsafe fn uninitialised(shape: Shape, dtype: DType, device: &Device) -> Result<Self> {
        let Some(count) = shape.dims().iter().try_fold(1usize, |count, &size| count.checked_mul(size)) else {
            bail!("a tensor of shape {shape:?} is too large to allocate")
        };
        // GPU allocators refuse a size of zero.
        let padded = || Shape::from(count.max(1));
        // SAFETY: the caller writes before reading.
        let storage = unsafe {
            match device {
                Device::Cpu => Storage::Cpu(cpu::allocate(count, dtype)?),
                Device::Cuda(device) => Storage::Cuda(device.alloc_uninit(&padded(), dtype)?),
                Device::Metal(device) => Storage::Metal(device.alloc_uninit(&padded(), dtype)?),
            }
        };
        Ok(Self { storage, shape })
    }

    pub(super) fn zeros(shape: Shape, dtype: DType, device: &Device) -> Result<Self> {
        let storage = match device {
            Device::Cpu => Storage::Cpu(CpuDevice.zeros_impl(&shape, dtype)?),
            Device::Cuda(device) => Storage::Cuda(device.zeros_impl(&shape, dtype)?),
            Device::Metal(device) => Storage::Metal(device.zeros_impl(&shape, dtype)?),
        };
        Ok(Self { storage, shape })
    }

    /// The same elements in another shape of the same size.
    pub fn with_shape(self, shape: impl Into<Shape>) -> Self {
        let shape = shape.into();
        assert_eq!(shape.elem_count(), self.shape.elem_count());
        Self { shape, ..self }
    }

    /// A tensor that autograd does not track.
    pub fn into_tensor(self) -> Tensor {
        Tensor::from_storage(self.storage, self.shape, BackpropOp::none(), false)
    }
}

/// Equal for two live tensors exactly when they are views of one storage.
pub fn storage_address(tensor: &Tensor) -> usize {
    std::ptr::from_ref::<Storage>(&tensor.storage_and_layout().0) as usize
}

/// `to_device`, for untracked tensors. candle's fails on an empty tensor, and moves all the storage behind a view.
pub fn transfer(tensor: &Tensor, device: &Device) -> Result<Tensor> {
    match tensor.device() {
        from if from.same_device(device) => Ok(tensor.clone()),
        _ if tensor.elem_count() == 0 => Tensor::zeros(tensor.shape(), tensor.dtype(), device),
        Device::Cpu if tensor.is_contiguous() && tensor.layout().start_offset() == 0 => tensor.to_device(device),
        _ => tensor.force_contiguous()?.to_device(device),
    }
}

/// `to_dtype`, for untracked tensors. On Metal, candle's panics on an empty tensor.
pub fn convert(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    if tensor.elem_count() == 0 {
        Tensor::zeros(tensor.shape(), dtype, tensor.device())
    } else {
        tensor.to_dtype(dtype)
    }
}

/// Copies `values` into `target`'s own storage, so that whatever holds `target` sees them. Casts first, because
/// Metal's copy doesn't check the dtype.
pub fn overwrite(target: &Tensor, values: &Tensor) -> Result<()> {
    if target.elem_count() == 0 {
        return Ok(());
    }
    if !target.is_contiguous() {
        bail!("a tensor that is not contiguous can't be filled in place")
    }
    let values = transfer(&values.to_dtype(target.dtype())?, target.device())?;
    if target.is_variable() {
        Var::from_tensor(target)?.set(&values)
    } else {
        target.flatten_all()?.slice_set(&values.flatten_all()?.contiguous()?, 0, 0)
    }
}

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
