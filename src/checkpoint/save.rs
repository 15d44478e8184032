//! Atomic, durable saving, one tensor at a time.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, ErrorKind, Write};
use std::path::Path;

use candle_core::{Error, Result, Tensor, bail};
use safetensors::tensor::TensorInfo;
use serde_json::json;

use super::error::file_error;
use super::file::MAX_HEADER_BYTES;
use super::records::{FORMAT_VERSION, RESERVED, VERSION_KEY};
use crate::tensor::{bytes, download};

const METADATA_KEY: &str = "__metadata__";
/// How the name of a file that is still being written starts.
pub const PARTIAL_PREFIX: &str = ".partial-";

/// How to save a checkpoint.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct SaveOptions {
    /// Text to store in the file's header. Keys that start with `candle_layers.` are reserved.
    pub metadata: BTreeMap<String, String>,
}

impl SaveOptions {
    /// Adds one entry to the [`metadata`](#structfield.metadata).
    #[must_use]
    pub fn metadata(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.metadata.insert(key.into(), value.into());
        self
    }
}

/// Saves tensors along with the crate's own records, each a name and its JSON.
pub fn save_with_records(
    tensors: &[(String, Tensor)],
    path: &Path,
    options: &SaveOptions,
    records: Vec<(&str, String)>,
) -> Result<()> {
    // The widest dtypes go first, so that every tensor is aligned.
    let mut tensors: Vec<_> = tensors.iter().collect();
    tensors.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype().size_in_bytes()));
    let write = || {
        let header = header(&tensors, metadata(options, records)?)?;
        replace(path, |file| {
            let mut file = BufWriter::new(file);
            file.write_all(&(header.len() as u64).to_le_bytes())?;
            file.write_all(&header)?;
            for (_, tensor) in tensors.iter().filter(|(_, tensor)| tensor.elem_count() > 0) {
                let tensor = download(&tensor.detach())?.contiguous()?;
                bytes::with_bytes(&tensor, |bytes| Ok(file.write_all(bytes)?))?;
            }
            Ok(file.flush()?)
        })
    };
    write().map_err(|cause| file_error(path, cause))
}

fn metadata(options: &SaveOptions, records: Vec<(&str, String)>) -> Result<BTreeMap<String, String>> {
    if let Some(key) = options.metadata.keys().find(|key| key.starts_with(RESERVED)) {
        bail!("the metadata key {key:?} is reserved")
    }
    let mut metadata = options.metadata.clone();
    // transformers refuses a file without it.
    metadata.entry("format".into()).or_insert("pt".into());
    if !records.is_empty() {
        metadata.insert(VERSION_KEY.into(), FORMAT_VERSION.into());
    }
    metadata.extend(records.into_iter().map(|(name, text)| (format!("{RESERVED}{name}"), text)));
    Ok(metadata)
}

/// Sorted, so that the same model always gives the same bytes. The library's writer hashes the metadata.
fn header(tensors: &[&(String, Tensor)], metadata: BTreeMap<String, String>) -> Result<Vec<u8>> {
    let mut entries = BTreeMap::from([(METADATA_KEY, json!(metadata))]);
    let mut offset = 0;
    for (name, tensor) in tensors {
        if !bytes::is_supported(tensor.dtype()) {
            return Err(Error::msg(bytes::unsupported(name, tensor.dtype().as_str())));
        }
        let end = offset + tensor.elem_count() * tensor.dtype().size_in_bytes();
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

/// Writes a new file beside `path`, and renames it into place once it is on disk.
fn replace(path: &Path, write: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    // A link stays a link, and its target is replaced.
    let (path, permissions) = match path.metadata() {
        Ok(old) if old.is_file() => (path.canonicalize()?, Some(old.permissions())),
        Ok(_) => bail!("not a regular file; give the name of a file to write"),
        Err(error) if error.kind() == ErrorKind::NotFound => match path.read_link() {
            Ok(target) => return replace(&path.with_file_name(target), write),
            Err(_) => (std::path::absolute(path)?, None),
        },
        Err(error) => return Err(error.into()),
    };
    let Some(folder) = path.parent().filter(|folder| folder.is_dir()) else { bail!("its folder does not exist") };

    let mut builder = tempfile::Builder::new();
    #[cfg(unix)]
    if permissions.is_none() {
        // The umask narrows this, as it does for any new file.
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    }
    let temporary = builder.prefix(PARTIAL_PREFIX).tempfile_in(folder)?;
    write(temporary.as_file())?;
    if let Some(permissions) = permissions {
        temporary.as_file().set_permissions(permissions)?;
    }
    sync(temporary.as_file())?;
    temporary.persist(&path).map_err(|failure| failure.error)?;
    Ok(sync_folder(folder)?)
}

/// Puts a folder's names on disk. Windows can't open a folder as a file.
pub fn sync_folder(folder: &Path) -> std::io::Result<()> {
    if cfg!(unix) { sync(&File::open(folder)?) } else { Ok(()) }
}

/// Some network and FUSE file systems can't sync, and that should not lose a run's weights.
fn sync(file: &File) -> std::io::Result<()> {
    match file.sync_all() {
        Err(error) if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::InvalidInput) => Ok(()),
        result => result,
    }
}

/// Writes named tensors to `path`. The old file stays whole until the new one is on disk.
pub fn save(tensors: &[(String, Tensor)], path: impl AsRef<Path>, options: &SaveOptions) -> Result<()> {
    save_with_records(tensors, path.as_ref(), options, Vec::new())
}
