//! Configs and shard indexes.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use candle_core::Result;

use super::error::file_error;
use super::file::placeholder;
use super::folder::{Folder, open_saved};

/// Reads a small text file, with or without a byte-order mark.
pub(crate) fn read_text(path: &Path, limit_mib: u64) -> Result<String> {
    text_of(open_saved(path, |path| File::open(path))?, path, limit_mib)
}

/// [`read_text`], for a file of an open folder.
pub(crate) fn read_text_in(folder: &Folder, name: impl AsRef<Path>, limit_mib: u64) -> Result<String> {
    let path = folder.path().join(&name);
    text_of(File::open(folder.locate(name)?).map_err(|cause| file_error(&path, cause))?, &path, limit_mib)
}

fn text_of(file: File, path: &Path, limit_mib: u64) -> Result<String> {
    let limit = limit_mib << 20;
    let mut bytes = Vec::new();
    let size = file.take(limit + 1).read_to_end(&mut bytes).map_err(|cause| file_error(path, cause))?;
    if size as u64 > limit {
        return Err(file_error(path, format_args!("the file is larger than the limit of {limit_mib} MiB")));
    }
    match placeholder(&bytes) {
        Some(cause) => Err(file_error(path, cause)),
        None => Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned()),
    }
}
