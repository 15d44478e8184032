//! Writes one safetensors file, a tensor at a time.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, Write};

use candle_core::{Error, Result, Tensor, bail};
use safetensors::tensor::TensorInfo;
use serde_json::json;

use super::file::MAX_HEADER_BYTES;
use crate::tensor::{Named, bytes, contiguous, download};

const METADATA_KEY: &str = "__metadata__";

pub type Metadata = BTreeMap<String, String>;

pub fn write(file: &File, tensors: &[Named], metadata: &Metadata) -> Result<()> {
    // The widest dtypes go first, so that every tensor is aligned.
    let mut tensors: Vec<_> = tensors.iter().collect();
    tensors.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype().size_in_bytes()));
    let header = header(&tensors, metadata)?;
    let mut file = BufWriter::new(file);
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    for (_, tensor) in tensors.iter().filter(|(_, tensor)| tensor.elem_count() > 0) {
        let tensor = contiguous(&download(&tensor.detach())?)?;
        bytes::with_bytes(&tensor, |bytes| Ok(file.write_all(bytes)?))?;
    }
    Ok(file.flush()?)
}

pub fn size_in_bytes(tensor: &Tensor) -> usize {
    tensor.elem_count() * tensor.dtype().size_in_bytes()
}

/// Sorted, so that the same model always gives the same bytes. The safetensors crate's writer orders the metadata by
/// hash.
fn header(tensors: &[&Named], metadata: &Metadata) -> Result<Vec<u8>> {
    let mut entries = BTreeMap::from([(METADATA_KEY, json!(metadata))]);
    let mut offset = 0;
    for (name, tensor) in tensors {
        if !bytes::is_supported(tensor.dtype()) {
            return Err(Error::msg(bytes::unsupported(name, tensor.dtype().as_str())));
        }
        let end = offset + size_in_bytes(tensor);
        let info =
            TensorInfo { dtype: tensor.dtype().into(), shape: tensor.dims().into(), data_offsets: (offset, end) };
        if entries.insert(name, json!(info)).is_some() {
            bail!("the name {name:?} is used twice")
        }
        offset = end;
    }
    let mut header = serde_json::to_vec(&entries).map_err(Error::wrap)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    if header.len() as u64 > MAX_HEADER_BYTES {
        bail!("the names and metadata take more than the limit of {MAX_HEADER_BYTES} bytes")
    }
    Ok(header)
}
