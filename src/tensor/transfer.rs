//! Moves untracked values between devices, dtypes and tensors.

#![allow(clippy::disallowed_methods, reason = "this is where the rest of the crate does these things")]

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, CudaStorage, DType, Device, InplaceOp2, Layout, MetalStorage};
use candle_core::{Result, Tensor, Var, WithDType, bail};

use super::borrow::capacity;
use super::bytes::with_bytes;
use super::counts::count;
use super::device::Backend;
use super::footprint::storage_order;
use super::pages::check_room;
use super::unwritten::Unwritten;
use super::version::Write;
use super::wait::{make_room_for_upload, wait_for};

/// `to_device`. candle's fails on an empty tensor and between two Metal devices, and moves all the storage behind a
/// view.
pub fn transfer(tensor: &Tensor, device: &Device) -> Result<Tensor> {
    match (tensor.device(), device) {
        (from, to) if from.same_device(to) => Ok(tensor.clone()),
        (Device::Cuda(_), Device::Cuda(_)) if tensor.elem_count() > 0 => tensor.force_contiguous()?.to_device(device),
        _ => upload(&download(tensor)?, device),
    }
}

/// A CPU tensor's values on `device`. On the CPU that is the tensor itself.
pub fn upload(values: &Tensor, device: &Device) -> Result<Tensor> {
    let backend = Backend::of(device);
    if !backend.is_gpu() {
        return Ok(values.clone());
    }
    if values.elem_count() == 0 {
        return Tensor::zeros(values.shape(), values.dtype(), device);
    }
    let bytes = values.elem_count() * values.dtype().size_in_bytes();
    let fills_its_storage = values.is_contiguous() && capacity(&values.storage_and_layout().0) == bytes;
    let compact = if fills_its_storage { values.clone() } else { copy(values)? };
    if backend.pools_uploads() {
        make_room_for_upload(device, bytes)?;
    }
    count(|counts| counts.uploads += 1);
    compact.to_device(device)
}

/// The values on the CPU. From a GPU, that waits for all its work.
pub fn download(tensor: &Tensor) -> Result<Tensor> {
    if !Backend::of(tensor.device()).is_gpu() {
        return Ok(tensor.clone());
    }
    if tensor.elem_count() == 0 {
        return Tensor::zeros(tensor.shape(), tensor.dtype(), &Device::Cpu);
    }
    count(|counts| counts.readbacks += 1);
    check_room(tensor.elem_count(), tensor.dtype())?;
    // candle's GPUs copy one run of any dtype, but have no strided copy for some.
    let source = if tensor.is_contiguous() { tensor.force_contiguous()? } else { tensor.clone() };
    let values = source.to_device(&Device::Cpu)?;
    // The device is idle by now. But Metal's readback has asked only the last command buffer whether it failed.
    wait_for(tensor.device())?;
    Ok(values)
}

/// All the elements, in order, as `T`.
pub fn elements<T: WithDType>(tensor: &Tensor) -> Result<Vec<T>> {
    let values = contiguous(&convert(&download(&tensor.detach())?, T::DTYPE)?)?;
    check_room(values.elem_count(), T::DTYPE)?;
    values.flatten_all()?.to_vec1()
}

/// Of the elements' bytes, on any device.
pub fn crc32_of(tensors: impl IntoIterator<Item = Result<Tensor>>) -> Result<u32> {
    let mut hasher = crc32fast::Hasher::new();
    for tensor in tensors {
        with_bytes(&contiguous(&download(&tensor?.detach())?)?, |bytes| {
            hasher.update(bytes);
            Ok(())
        })?;
    }
    Ok(hasher.finalize())
}

/// `to_dtype`. On Metal, candle's panics on an empty tensor.
pub fn convert(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    if tensor.dtype() == dtype {
        return Ok(tensor.clone());
    }
    if tensor.elem_count() == 0 {
        return Tensor::zeros(tensor.shape(), dtype, tensor.device());
    }
    check_room_like(tensor, dtype)?;
    tensor.to_dtype(dtype)
}

/// `contiguous`, with an error where candle's would abort for lack of memory.
pub fn contiguous(tensor: &Tensor) -> Result<Tensor> {
    if tensor.is_contiguous() { Ok(tensor.clone()) } else { copy(tensor) }
}

fn copy(tensor: &Tensor) -> Result<Tensor> {
    check_room_like(tensor, tensor.dtype())?;
    tensor.force_contiguous()
}

/// `Var::from_tensor`, likewise. It copies any tensor but a variable.
pub fn variable_from(tensor: &Tensor) -> Result<Tensor> {
    if tensor.is_variable() {
        return Ok(tensor.clone());
    }
    check_room_like(tensor, tensor.dtype())?;
    // candle would round its size up to a power of two.
    if tensor.device().is_metal() && tensor.elem_count() > 0 {
        let room = Unwritten::new(tensor.shape().clone(), tensor.dtype(), tensor.device())?;
        // SAFETY: a GPU's memory may be read whatever it holds, and the copy fills it.
        let variable = unsafe { room.assume_written() }.into_variable();
        variable.inplace_op2(&contiguous(&tensor.detach())?, &CopyRun { start: 0, write: Write::to(&variable) })?;
        return Ok(variable);
    }
    Ok(Var::from_tensor(tensor)?.into_inner())
}

/// Fails if there is no room for as many elements of `dtype`. A GPU's allocations fail with an error already.
pub fn check_room_like(tensor: &Tensor, dtype: DType) -> Result<()> {
    if let Device::Cpu = tensor.device() { check_room(tensor.elem_count(), dtype) } else { Ok(()) }
}

/// Copies the CPU tensor `values` into `target`'s own storage, so that whatever holds `target` sees them.
pub fn overwrite(target: &Tensor, values: &Tensor) -> Result<()> {
    if target.elem_count() == 0 {
        return Ok(());
    }
    let Some(order) = storage_order(target) else {
        bail!("a tensor with gaps or repeats, which is not contiguous in any order, can't be filled in place")
    };
    if target.shape() != values.shape() {
        bail!("a tensor of shape {:?} can't be filled with values of shape {:?}", target.dims(), values.dims())
    }
    overwrite_from(0, target, &values.permute(order)?)
}

/// [`overwrite`], for a run of the elements of a `target` that has no gaps. `start` counts them as they are stored.
pub fn overwrite_from(start: usize, target: &Tensor, values: &Tensor) -> Result<()> {
    if storage_order(target).is_none() || start + values.elem_count() > target.elem_count() {
        bail!("a tensor of shape {:?} has no run of {} elements from {start} on", target.dims(), values.elem_count())
    }
    // Metal's copy doesn't check the dtype.
    let values = contiguous(&convert(values, target.dtype())?)?;
    target.inplace_op2(&upload(&values, target.device())?, &CopyRun { start, write: Write::to_any_view(target) })
}

/// Copies `values` into a contiguous `target` of as many elements, on its own device and in its dtype.
pub fn assign(target: &Tensor, values: &Tensor) -> Result<()> {
    if !target.is_contiguous() || target.elem_count() != values.elem_count() {
        bail!("{values:?} can't fill {target:?}, which must be contiguous")
    }
    if target.elem_count() == 0 {
        return Ok(());
    }
    let values = contiguous(&convert(values, target.dtype())?)?;
    target.inplace_op2(&values, &CopyRun { start: 0, write: Write::to_any_view(target) })
}

/// Adds 1 to a contiguous tensor of integers, in place and on its device.
pub fn increment(counter: &Tensor) -> Result<()> {
    counter.inplace_op2(&counter.detach().affine(1.0, 1.0)?, &CopyRun { start: 0, write: Write::to(counter) })
}

/// A copy between contiguous tensors, which on a GPU needs no kernel. `slice_set` does, and CUDA has none for i16, for
/// i32, or for bf16 below sm_80.
struct CopyRun {
    start: usize,
    write: Write,
}

impl CopyRun {
    fn copy<S: BackendStorage>(&self, to: &mut S, place: &Layout, from: &S, layout: &Layout) -> Result<()> {
        self.write.record();
        from.copy_strided_src(to, place.start_offset() + self.start, layout)
    }
}

impl InplaceOp2 for CopyRun {
    fn name(&self) -> &'static str {
        "fill"
    }

    fn cpu_fwd(&self, to: &mut CpuStorage, place: &Layout, from: &CpuStorage, layout: &Layout) -> Result<()> {
        self.copy(to, place, from, layout)
    }

    fn cuda_fwd(&self, to: &mut CudaStorage, place: &Layout, from: &CudaStorage, layout: &Layout) -> Result<()> {
        self.copy(to, place, from, layout)
    }

    fn metal_fwd(&self, to: &mut MetalStorage, place: &Layout, from: &MetalStorage, layout: &Layout) -> Result<()> {
        self.copy(to, place, from, layout)
    }
}
