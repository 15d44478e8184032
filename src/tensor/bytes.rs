//! A CPU tensor's own memory as bytes, so that reading and writing need no copy.

use candle_core::{CpuStorage, DType, Layout, Result, Storage, Tensor, bail};

use super::device::Backend;
use super::pages::check_room;

const _: () = assert!(cfg!(target_endian = "little"), "safetensors files are little-endian");

macro_rules! as_bytes {
    ($storage:expr, $cast:ident) => {
        match $storage {
            CpuStorage::U8(values) => bytemuck::$cast::<_, u8>(values),
            CpuStorage::U32(values) => bytemuck::$cast(values),
            CpuStorage::I16(values) => bytemuck::$cast(values),
            CpuStorage::I32(values) => bytemuck::$cast(values),
            CpuStorage::I64(values) => bytemuck::$cast(values),
            CpuStorage::BF16(values) => bytemuck::$cast(values),
            CpuStorage::F16(values) => bytemuck::$cast(values),
            CpuStorage::F32(values) => bytemuck::$cast(values),
            CpuStorage::F64(values) => bytemuck::$cast(values),
            _ => bail!("the tensor's dtype is not supported"),
        }
    };
}

pub fn bytes_of(storage: &CpuStorage) -> Result<&[u8]> {
    Ok(as_bytes!(storage, cast_slice))
}

pub fn bytes_of_mut(storage: &mut CpuStorage) -> Result<&mut [u8]> {
    Ok(as_bytes!(storage, cast_slice_mut))
}

pub fn is_supported(dtype: DType) -> bool {
    use DType::*;
    matches!(dtype, U8 | U32 | I16 | I32 | I64 | BF16 | F16 | F32 | F64)
}

pub fn unsupported(name: &str, dtype: impl std::fmt::Display) -> String {
    format!("{name:?} has dtype {dtype}; the supported ones are f32, f64, f16, bf16, u8, u32, i16, i32 and i64")
}

pub(super) fn byte_range(layout: &Layout, dtype: DType) -> Result<std::ops::Range<usize>> {
    let Some((start, end)) = layout.contiguous_offsets() else { bail!("the tensor is not contiguous") };
    Ok(start * dtype.size_in_bytes()..end * dtype.size_in_bytes())
}

/// The bytes of the contiguous tensor that lies in `storage`.
pub fn run_of<'a>(storage: &'a CpuStorage, layout: &Layout, dtype: DType) -> Result<&'a [u8]> {
    // An empty one may start anywhere. This slice of it is still aligned.
    let range = if layout.dims().contains(&0) { 0..0 } else { byte_range(layout, dtype)? };
    match bytes_of(storage)?.get(range) {
        Some(bytes) => Ok(bytes),
        None => bail!("the tensor's shape reaches past its stored elements"),
    }
}

/// Lends the bytes of a contiguous CPU tensor.
pub fn with_bytes<T>(tensor: &Tensor, visit: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else { bail!("the tensor is not on the CPU") };
    visit(run_of(storage, layout, tensor.dtype())?)
}

/// A number that almost any change to the elements changes. `None` on a GPU, which it would make the host wait for.
pub fn checksum(tensor: &Tensor) -> Result<Option<u64>> {
    if Backend::of(tensor.device()).is_gpu() || tensor.elem_count() == 0 {
        return Ok(None);
    }
    if !tensor.is_contiguous() {
        check_room(tensor.elem_count(), tensor.dtype())?;
    }
    let mix = |sum: u64, word: u64| sum.rotate_left(5).wrapping_add(word);
    with_bytes(&tensor.detach().contiguous()?, |bytes| {
        let (words, rest) = bytes.as_chunks();
        let words = words.iter().map(|&word| u64::from_le_bytes(word));
        let rest = rest.iter().map(|&byte| u64::from(byte));
        Ok(Some(words.chain(rest).fold(0, mix)))
    })
}
