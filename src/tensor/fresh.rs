//! New buffers, on any device.

use candle_core::backend::BackendDevice;
use candle_core::cpu_backend::CpuDevice;
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Device, Result, Shape, Storage, Tensor, WithDType, bail};

use super::borrow::StorageMut;
use super::bytes::bytes_of_mut;
use super::dims::check_size;
use super::order::Order;
use super::pages::{check_room, reserve};

/// A kernel's output, not yet a tensor, so that it can still become a node of the graph.
pub struct Fresh {
    pub(crate) storage: Storage,
    /// As it is stored.
    pub(crate) shape: Shape,
    pub(crate) order: Order,
}

impl Fresh {
    pub(crate) fn zeros(shape: Shape, dtype: DType, device: &Device) -> Result<Self> {
        // GPU allocators refuse a size of zero.
        let padded = || Shape::from(shape.elem_count().max(1));
        let storage = match device {
            Device::Cpu => {
                check_size(shape.dims())?;
                check_room(shape.elem_count(), dtype)?;
                Storage::Cpu(CpuDevice.zeros_impl(&shape, dtype)?)
            }
            Device::Cuda(device) => Storage::Cuda(device.zeros_impl(&padded(), dtype)?),
            Device::Metal(device) => Storage::Metal(device.zeros_impl(&padded(), dtype)?),
        };
        Ok(Self { storage, shape, order: Order::RowMajor })
    }

    /// Takes the vector as its storage.
    pub(crate) fn from_vec<T: WithDType>(values: Vec<T>, shape: Shape) -> Self {
        assert_eq!(values.len(), shape.elem_count());
        Self { storage: Storage::Cpu(T::to_cpu_storage_owned(values)), shape, order: Order::RowMajor }
    }

    /// A scalar whose value means nothing, and that nothing writes. It isn't empty, because candle's GPU back ends
    /// can't fill an empty tensor, and its sum of two is untracked.
    pub(crate) fn placeholder(device: &Device) -> Result<Self> {
        let shape = Shape::from(());
        let storage = match device {
            Device::Cpu => Storage::Cpu(CpuStorage::F32(vec![0.0])),
            // SAFETY: any bits in a GPU's memory are an f32.
            Device::Cuda(device) => Storage::Cuda(unsafe { device.alloc_uninit(&shape, DType::F32)? }),
            #[cfg(feature = "metal")]
            Device::Metal(device) => Storage::Metal(shared_zero(device)?),
            #[cfg(not(feature = "metal"))]
            Device::Metal(device) => Storage::Metal(device.zeros_impl(&shape, DType::F32)?),
        };
        Ok(Self { storage, shape, order: Order::RowMajor })
    }

    /// Takes the shape for that of a tensor whose dimensions were put in `order`.
    pub(crate) fn stored_as(self, order: Order) -> Self {
        Self { order, ..self }
    }

    pub fn logical_dims(&self) -> Vec<usize> {
        self.order.logical(self.shape.dims().iter().copied())
    }

    /// The same elements in another stored shape of the same size.
    pub fn with_shape(self, shape: impl Into<Shape>) -> Self {
        let shape = shape.into();
        assert_eq!(shape.elem_count(), self.shape.elem_count());
        Self { shape, ..self }
    }

    pub(crate) fn storage_mut(&mut self) -> Result<StorageMut<'_>> {
        Ok(match &mut self.storage {
            Storage::Cpu(storage) => StorageMut::Cpu(bytes_of_mut(storage)?),
            Storage::Cuda(storage) => StorageMut::Cuda(storage),
            Storage::Metal(storage) => StorageMut::Metal(storage),
        })
    }

    /// A tensor that autograd does not track.
    pub fn into_tensor(self) -> Tensor {
        self.order.logical_view(Tensor::from_storage(self.storage, self.shape, BackpropOp::none(), false))
    }

    pub(crate) fn into_variable(self) -> Tensor {
        Tensor::from_storage(self.storage, self.shape, BackpropOp::none(), true)
    }
}

/// `Tensor::zeros` on the CPU, with an error where that would abort for lack of memory.
pub fn zeros_on_host(dims: &[usize], dtype: DType) -> Result<Tensor> {
    fn zeros<T: WithDType>(dims: &[usize]) -> Result<Tensor> {
        let count = dims.iter().product();
        let mut values = reserve(count)?;
        values.resize(count, T::zero());
        Tensor::from_vec(values, dims, &Device::Cpu)
    }
    check_size(dims)?;
    match dtype {
        DType::U8 => zeros::<u8>(dims),
        DType::U32 => zeros::<u32>(dims),
        DType::I16 => zeros::<i16>(dims),
        DType::I32 => zeros::<i32>(dims),
        DType::I64 => zeros::<i64>(dims),
        DType::BF16 => zeros::<half::bf16>(dims),
        DType::F16 => zeros::<half::f16>(dims),
        DType::F32 => zeros::<f32>(dims),
        DType::F64 => zeros::<f64>(dims),
        _ => bail!("dtype {} is not supported", dtype.as_str()),
    }
}

/// candle's pool would give a scalar any idle buffer, however large, and the graph would then hold on to that.
#[cfg(feature = "metal")]
fn shared_zero(device: &candle_core::MetalDevice) -> Result<candle_core::MetalStorage> {
    use std::collections::hash_map::{Entry, HashMap};
    use std::sync::{Arc, LazyLock, Mutex};

    use candle_core::metal_backend::DeviceId;
    use candle_metal_kernels::metal::Buffer;

    use super::locking::lock;

    // Not the storages, which would keep their devices alive.
    static BUFFERS: LazyLock<Mutex<HashMap<DeviceId, Arc<Buffer>>>> = LazyLock::new(Mutex::default);

    let buffer = match lock(&BUFFERS).entry(device.id()) {
        Entry::Occupied(known) => known.get().clone(),
        Entry::Vacant(room) => room.insert(device.new_buffer_with_data(&[0f32])?).clone(),
    };
    Ok(candle_core::MetalStorage::new(buffer, device.clone(), 1, DType::F32))
}
