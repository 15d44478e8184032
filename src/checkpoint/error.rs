//! Errors that give a path.

use std::fmt::Display;
use std::path::Path;

use candle_core::Error;

/// An error about a file.
pub(crate) fn file_error(path: &Path, cause: impl Display) -> Error {
    Error::msg(format!("{}: {cause}", path.display()))
}
