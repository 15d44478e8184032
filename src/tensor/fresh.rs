//! New buffers, on any device.

use candle_core::backend::BackendDevice;
use candle_core::cpu_backend::CpuDevice;
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Device, Result, Shape, Storage, Tensor};

/// A kernel's contiguous output, not yet a tensor, so that it can still become a node of the graph.
pub struct Fresh {
    pub(crate) storage: Storage,
    pub(crate) shape: Shape,
}

impl Fresh {
    pub(crate) fn zeros(shape: Shape, dtype: DType, device: &Device) -> Result<Self> {
        // GPU allocators refuse a size of zero.
        let padded = || Shape::from(shape.elem_count().max(1));
        let storage = match device {
            Device::Cpu => Storage::Cpu(CpuDevice.zeros_impl(&shape, dtype)?),
            Device::Cuda(device) => Storage::Cuda(device.zeros_impl(&padded(), dtype)?),
            Device::Metal(device) => Storage::Metal(device.zeros_impl(&padded(), dtype)?),
        };
        Ok(Self { storage, shape })
    }

    /// A scalar whose value no kernel reads. A GPU is spared filling it. It isn't empty, because candle's GPU back ends
    /// can't fill an empty tensor, and its sum of two is untracked.
    pub(crate) fn placeholder(device: &Device) -> Result<Self> {
        let shape = Shape::from(());
        let storage = match device {
            Device::Cpu => Storage::Cpu(CpuStorage::F32(vec![0.0])),
            // SAFETY: any bits in a GPU's memory are an f32.
            Device::Cuda(device) => Storage::Cuda(unsafe { device.alloc_uninit(&shape, DType::F32)? }),
            // SAFETY: as above.
            Device::Metal(device) => Storage::Metal(unsafe { device.alloc_uninit(&shape, DType::F32)? }),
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

    pub(crate) fn into_variable(self) -> Tensor {
        Tensor::from_storage(self.storage, self.shape, BackpropOp::none(), true)
    }
}
