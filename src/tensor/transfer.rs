//! Moves values between devices, dtypes and tensors.

use candle_core::{DType, Device, Result, Storage, Tensor, Var, bail};

use super::bytes::bytes_of;

/// `to_device`, for untracked tensors. candle's fails on an empty tensor, and moves all the storage behind a view.
pub fn transfer(tensor: &Tensor, device: &Device) -> Result<Tensor> {
    match tensor.device() {
        from if from.same_device(device) => Ok(tensor.clone()),
        _ if tensor.elem_count() == 0 => Tensor::zeros(tensor.shape(), tensor.dtype(), device),
        Device::Cpu if fills_its_storage(tensor)? => tensor.to_device(device),
        // From Metal, candle copies only to the host.
        Device::Metal(_) if !device.is_cpu() => transfer(tensor, &Device::Cpu)?.to_device(device),
        _ => tensor.force_contiguous()?.to_device(device),
    }
}

fn fills_its_storage(tensor: &Tensor) -> Result<bool> {
    let Storage::Cpu(storage) = &*tensor.storage_and_layout().0 else { return Ok(false) };
    Ok(tensor.is_contiguous() && bytes_of(storage)?.len() == tensor.elem_count() * tensor.dtype().size_in_bytes())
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
