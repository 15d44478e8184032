//! One tensor of a file, read whole or a chunk at a time.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::SystemTime;

use candle_core::{DType, Error, Result, Tensor};
use safetensors::tensor::TensorInfo;

use super::dtypes::{decode, first_unrepresentable, may_overflow, read_as};
use super::error::file_error;
use crate::tensor::{
    Backend, bytes, elements, overwrite, overwrite_from, saturating_product, with_bytes_mut, zeros_on_host,
};

/// Values that must be converted or checked pass through memory this many at a time.
const CHUNK: usize = 1 << 17;
/// Larger, because each upload may make the host wait.
const GPU_CHUNK: usize = 1 << 24;

/// A file of tensors.
pub struct Shard {
    pub path: PathBuf,
    pub access: Access,
    pub data_start: u64,
}

pub enum Access {
    /// It stays the same file even if a save replaces it meanwhile.
    Open(File),
    /// Opened for each read, since a checkpoint may have more shards than a process may have open files.
    Closed(Stamp),
}

/// What shows that a file has changed.
#[derive(PartialEq)]
pub struct Stamp {
    size: u64,
    modified: Option<SystemTime>,
}

impl Stamp {
    pub fn of(file: &File) -> io::Result<Self> {
        let facts = file.metadata()?;
        Ok(Self { size: facts.len(), modified: facts.modified().ok() })
    }
}

impl Shard {
    fn read_at(&self, offset: usize, bytes: &mut [u8]) -> io::Result<()> {
        let mut read_from = |mut file: &File| {
            file.seek(SeekFrom::Start(self.data_start + offset as u64))?;
            file.read_exact(bytes)
        };
        match &self.access {
            Access::Open(file) => read_from(file),
            Access::Closed(stamp) => {
                let file = File::open(&self.path)?;
                if Stamp::of(&file)? != *stamp {
                    return Err(io::Error::other("another program changed the file while it was being read"));
                }
                read_from(&file)
            }
        }
    }
}

/// A tensor that has not been read yet.
pub struct Entry {
    shard: Rc<Shard>,
    name: String,
    info: TensorInfo,
}

impl Entry {
    pub fn new(shard: Rc<Shard>, name: String, info: TensorInfo) -> Self {
        Self { shard, name, info }
    }

    pub fn dims(&self) -> &[usize] {
        &self.info.shape
    }

    /// The dtype that it is read as.
    pub fn dtype(&self) -> Result<DType> {
        read_as(self.info.dtype)
            .ok_or_else(|| file_error(&self.shard.path, bytes::unsupported(&self.name, self.info.dtype)))
    }

    /// A new CPU tensor.
    pub fn read(&self) -> Result<Tensor> {
        let tensor = zeros_on_host(self.dims(), self.dtype()?).map_err(|cause| self.error(cause))?;
        self.read_into(&tensor)?;
        Ok(tensor)
    }

    /// Overwrites a tensor of the same shape.
    pub fn read_into(&self, target: &Tensor) -> Result<()> {
        if !target.is_contiguous() {
            return overwrite(target, &self.read()?);
        }
        let is_on_gpu = Backend::of(target.device()).is_gpu();
        if !is_on_gpu && self.info.dtype == target.dtype().into() {
            return with_bytes_mut(target, |bytes| self.read_bytes(0, bytes));
        }
        for chunk in self.chunks(if is_on_gpu { GPU_CHUNK } else { CHUNK }) {
            overwrite_from(chunk.start, target, &self.read_chunk(chunk)?)?;
        }
        Ok(())
    }

    /// Refuses values that `dtype` can't hold.
    pub fn check_fits(&self, dtype: DType) -> Result<()> {
        // u64 is read as i64, which can fail before any cast.
        let is_u64 = self.info.dtype == safetensors::Dtype::U64;
        if !may_overflow(self.dtype()?, dtype) && !is_u64 {
            return Ok(());
        }
        for chunk in self.chunks(CHUNK) {
            if let Some(value) = first_unrepresentable(&self.read_chunk(chunk)?, dtype)? {
                return Err(self.error(format_args!("it holds {value:?}, which the model's {} can't", dtype.as_str())));
            }
        }
        Ok(())
    }

    pub fn has_same_values(&self, other: &Self) -> Result<bool> {
        if self.dims() != other.dims() {
            return Ok(false);
        }
        for chunk in self.chunks(CHUNK) {
            let first = self.read_chunk(chunk.clone())?;
            let second = other.read_chunk(chunk)?.to_dtype(first.dtype())?;
            if bytes::with_bytes(&first, |first| bytes::with_bytes(&second, |second| Ok(first != second)))? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn is_all_zero(&self) -> Result<bool> {
        Ok(elements::<f64>(&self.read()?)?.iter().all(|&value| value == 0.0))
    }

    fn chunks(&self, length: usize) -> impl Iterator<Item = Range<usize>> {
        let count = saturating_product(self.dims().iter().copied());
        (0..count).step_by(length).map(move |start| start..count.min(start + length))
    }

    fn read_chunk(&self, chunk: Range<usize>) -> Result<Tensor> {
        // `decode` takes only the dtypes that this accepts.
        self.dtype()?;
        let size = self.info.dtype.bitsize() / 8;
        let mut bytes = vec![0; chunk.len() * size];
        self.read_bytes(chunk.start * size, &mut bytes)?;
        decode(self.info.dtype, &bytes).map_err(|cause| self.error(cause))
    }

    fn read_bytes(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.shard.read_at(self.info.data_offsets.0 + offset, bytes).map_err(|cause| self.error(cause))
    }

    fn error(&self, cause: impl Display) -> Error {
        file_error(&self.shard.path, format_args!("{}: {cause}", self.name))
    }
}
