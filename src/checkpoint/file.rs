//! One safetensors file: its header, and what to say when it is something else.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use candle_core::{DType, Device, Result, Tensor};
use safetensors::tensor::{Metadata, TensorInfo};

use super::error::file_error;
use crate::tensor::{Backend, bytes, overwrite};

/// The safetensors library's own limit.
pub const MAX_HEADER_BYTES: u64 = 100_000_000;
/// The header's length is the file's first word.
const LENGTH_BYTES: u64 = 8;

/// An open file. It stays the same file even if a save replaces it meanwhile.
struct Shard {
    path: PathBuf,
    file: File,
    data_start: u64,
}

/// A tensor that has not been read yet.
pub struct Entry {
    shard: Rc<Shard>,
    name: String,
    info: TensorInfo,
}

/// Reads the header, and checks it against the file's length.
pub fn open(path: &Path) -> Result<(BTreeMap<String, Entry>, BTreeMap<String, String>)> {
    let (shard, header) = read_header(path).map_err(|cause| file_error(path, cause))?;
    let shard = Rc::new(shard);
    let entry =
        |(name, info): (String, &TensorInfo)| (name.clone(), Entry { shard: shard.clone(), name, info: info.clone() });
    let metadata = header.metadata().iter().flatten().map(|(key, value)| (key.clone(), value.clone()));
    Ok((header.tensors().into_iter().map(entry).collect(), metadata.collect()))
}

fn read_header(path: &Path) -> std::result::Result<(Shard, Metadata), Box<dyn std::error::Error>> {
    // Opening a pipe would wait for a writer.
    if !path.metadata()?.is_file() {
        return Err("not a regular file".into());
    }
    let mut file = File::open(path)?;
    let size = file.metadata()?.len();
    let mut start = Vec::new();
    (&file).take(64).read_to_end(&mut start)?;
    let cut_off = |needed: u64| format!("the file is cut off: it has {size} bytes and needs at least {needed}");

    let length = start.first_chunk().map(|&word| u64::from_le_bytes(word));
    let length = match length.filter(|&length| length <= MAX_HEADER_BYTES && matches!(start.get(8), None | Some(b'{')))
    {
        Some(length) => length,
        None => return Err(diagnose(&start).unwrap_or_else(|| cut_off(LENGTH_BYTES)).into()),
    };
    let data_start = LENGTH_BYTES + length;
    if size < data_start {
        return Err(cut_off(data_start).into());
    }
    let mut text = vec![0; length as usize];
    file.seek(SeekFrom::Start(LENGTH_BYTES))?;
    file.read_exact(&mut text)?;
    let header: Metadata = serde_json::from_slice(&text).map_err(|cause| format!("the header is damaged: {cause}"))?;

    let needed = data_start.saturating_add(header.data_len() as u64);
    match size.checked_sub(needed) {
        Some(0) => Ok((Shard { path: path.to_owned(), file, data_start }, header)),
        Some(extra) => Err(format!("the file is damaged: {extra} bytes follow its last tensor").into()),
        None => Err(cut_off(needed).into()),
    }
}

/// Why a file that starts so stands in for the real one, if it does.
pub fn placeholder(start: &[u8]) -> Option<&'static str> {
    if start.is_empty() {
        Some("the file is empty")
    } else if start.starts_with(b"version https://git-lfs") {
        Some("this is a Git LFS pointer, not the file itself; run `git lfs pull`")
    } else {
        None
    }
}

pub const PICKLE: &str = "a PyTorch pickle checkpoint, not safetensors; convert it with `safetensors.torch.save_file`";

/// What a file with no safetensors header is. `None` if it is too short to tell.
fn diagnose(start: &[u8]) -> Option<String> {
    Some(match (placeholder(start), start) {
        (Some(cause), _) => cause.into(),
        (_, [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, 0x8a | 0x95 | b'}' | b'c', ..]) => format!("this is {PICKLE}"),
        (_, [b'G', b'G', b'U', b'F', ..]) => "this is a GGUF file, not safetensors".into(),
        _ if start.len() < LENGTH_BYTES as usize => return None,
        (_, [b'<', ..]) if start.is_ascii() => "this is a web page, not safetensors; download the raw file".into(),
        _ if start.get(8) == Some(&b'{') => format!("the header is larger than the limit of {MAX_HEADER_BYTES} bytes"),
        _ => "this is not a safetensors file".into(),
    })
}

impl Entry {
    pub fn dims(&self) -> &[usize] {
        &self.info.shape
    }

    pub fn dtype(&self) -> Result<DType> {
        let dtype = DType::try_from(self.info.dtype).ok().filter(|&dtype| bytes::is_supported(dtype));
        dtype.ok_or_else(|| file_error(&self.shard.path, bytes::unsupported(&self.name, self.info.dtype)))
    }

    /// A new CPU tensor, in the file's dtype.
    pub fn read(&self) -> Result<Tensor> {
        let tensor = Tensor::zeros(self.dims(), self.dtype()?, &Device::Cpu)?;
        self.read_bytes_into(&tensor)?;
        Ok(tensor)
    }

    /// Overwrites a contiguous tensor of the same shape.
    pub fn read_into(&self, target: &Tensor) -> Result<()> {
        if Backend::of(target.device()).is_gpu() || target.dtype() != self.dtype()? {
            return overwrite(target, &self.read()?);
        }
        self.read_bytes_into(target)
    }

    fn read_bytes_into(&self, target: &Tensor) -> Result<()> {
        let Shard { path, file, data_start } = &*self.shard;
        bytes::with_bytes_mut(target, |bytes| {
            let mut file = file;
            let start = SeekFrom::Start(data_start + self.info.data_offsets.0 as u64);
            file.seek(start).and_then(|_| file.read_exact(bytes)).map_err(|cause| file_error(path, cause))
        })
    }

    pub fn has_same_values(&self, other: &Self) -> Result<bool> {
        let first = self.read()?;
        let second = other.read()?.to_dtype(first.dtype())?;
        bytes::with_bytes(&first, |first| bytes::with_bytes(&second, |second| Ok(first == second)))
    }
}
