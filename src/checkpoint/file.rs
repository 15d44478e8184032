//! One safetensors file: its header, and what to say when it is something else.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::rc::Rc;

use candle_core::Result;
use safetensors::tensor::{Metadata, TensorInfo};

use super::entry::{Access, Entry, Shard};
use super::error::file_error;

/// The safetensors library's own limit.
pub const MAX_HEADER_BYTES: u64 = 100_000_000;
/// The header's length is the file's first word.
const LENGTH_BYTES: u64 = 8;

pub fn open_regular(path: &Path) -> io::Result<File> {
    // Opening a pipe would wait for a writer.
    if path.metadata()?.is_file() { File::open(path) } else { Err(io::Error::other("not a regular file")) }
}

/// The tensors of `file`, still unread, and the metadata. The header is checked against the file's length.
pub fn contents(
    file: File,
    path: &Path,
    access: fn(File) -> io::Result<Access>,
) -> Result<(BTreeMap<String, Entry>, BTreeMap<String, String>)> {
    let (data_start, header) = read_header(&file).map_err(|cause| file_error(path, cause))?;
    let access = access(file).map_err(|cause| file_error(path, cause))?;
    let shard = Rc::new(Shard { path: path.to_owned(), access, data_start });
    let entry = |(name, info): (String, &TensorInfo)| (name.clone(), Entry::new(shard.clone(), name, info.clone()));
    let metadata = header.metadata().iter().flatten().map(|(key, value)| (key.clone(), value.clone()));
    Ok((header.tensors().into_iter().map(entry).collect(), metadata.collect()))
}

/// Where the tensors start, and the header.
fn read_header(mut file: &File) -> std::result::Result<(u64, Metadata), Box<dyn std::error::Error>> {
    let size = file.metadata()?.len();
    let mut start = Vec::new();
    file.take(64).read_to_end(&mut start)?;
    let cut_off = |needed: u64| format!("the file is cut off: it has {size} bytes and needs at least {needed}");

    let length = start.first_chunk().map(|&word| u64::from_le_bytes(word));
    let starts_as_json = matches!(start.get(8..).unwrap_or_default().trim_ascii_start(), [] | [b'{', ..]);
    let Some(length) = length.filter(|&length| length <= MAX_HEADER_BYTES && starts_as_json) else {
        return Err(diagnose(&start).unwrap_or_else(|| cut_off(LENGTH_BYTES)).into());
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
        Some(0) => Ok((data_start, header)),
        Some(extra) => Err(format!("the file is damaged: {extra} bytes follow its last tensor").into()),
        None => Err(cut_off(needed).into()),
    }
}

/// If these first bytes are those of a placeholder and not of the real file, the error to give.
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
