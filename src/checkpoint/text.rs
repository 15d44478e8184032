//! Configs and shard indexes.

use std::path::Path;

use candle_core::Result;

use super::error::file_error;
use super::file::placeholder;

/// Reads a small text file, with or without a byte-order mark.
pub(crate) fn read_text(path: &Path, limit_mib: u64) -> Result<String> {
    let mut bytes = Vec::new();
    let read = |file| std::io::Read::read_to_end(&mut std::io::Read::take(file, (limit_mib << 20) + 1), &mut bytes);
    if std::fs::File::open(path).and_then(read).map_err(|cause| file_error(path, cause))? as u64 > limit_mib << 20 {
        return Err(file_error(path, format_args!("the file is larger than the limit of {limit_mib} MiB")));
    }
    match placeholder(&bytes) {
        Some(cause) => Err(file_error(path, cause)),
        None => Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned()),
    }
}
