//! Configs and shard indexes.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use candle_core::Result;

use super::error::file_error;
use super::file::placeholder;

/// Reads a small text file, with or without a byte-order mark.
pub(crate) fn read_text(path: &Path, limit_mib: u64) -> Result<String> {
    let limit = limit_mib << 20;
    let file = File::open(path).map_err(|cause| file_error(path, cause))?;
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
