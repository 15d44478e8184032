//! Memory that the threads of a convolution share.

use candle_core::{DType, Device, Result, Storage, Tensor, bail};

use crate::backend::cpu::memory::CACHE_LINE;
use crate::tensor::{Unwritten, reserve};

pub const FLOATS_IN_A_LINE: usize = CACHE_LINE / size_of::<f32>();

/// The start of some floats, of which each task writes its own.
#[derive(Clone, Copy)]
pub struct Shared(*mut f32);

// SAFETY: it is only an address. Whoever follows it answers for that.
unsafe impl Sync for Shared {}

impl Shared {
    pub fn at(self, offset: usize) -> *mut f32 {
        self.0.wrapping_add(offset)
    }
}

/// Room for `length` floats that starts on a cache line, and the vector that owns it.
pub fn scratch(length: usize) -> Result<(Vec<f32>, Shared)> {
    let mut owner = reserve::<f32>(length.saturating_add(CACHE_LINE))?;
    let start = owner.as_mut_ptr().map_addr(|address| address.next_multiple_of(CACHE_LINE));
    Ok((owner, Shared(start)))
}

pub fn output(dims: Vec<usize>) -> Result<(Unwritten, Shared)> {
    let mut output = Unwritten::new(dims.into(), DType::F32, &Device::Cpu)?;
    let (start, _) = output.storage_mut().host_bytes().expect("it is on the CPU");
    Ok((output, Shared(start.cast())))
}

/// The elements of a contiguous tensor of f32, which must have as many as the shape `dims`.
pub fn values<'a>(tensor: &Tensor, storage: &'a Storage, dims: &[usize]) -> Result<&'a [f32]> {
    if let (Storage::Cpu(storage), Some((start, end))) = (storage, tensor.layout().contiguous_offsets())
        && let Some(values) = storage.as_slice::<f32>()?.get(start..end)
        && values.len() == dims.iter().product::<usize>()
    {
        return Ok(values);
    }
    bail!("convolution: {tensor:?} doesn't hold the elements of shape {dims:?} on the CPU")
}
