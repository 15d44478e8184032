//! Replaces a file so that it is whole at every moment, and on disk afterwards.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::Path;

use candle_core::{Result, bail};

/// How the name of a file that is still being written starts.
pub const PARTIAL_PREFIX: &str = ".partial-";

/// [`replace`], with JSON for people to read.
pub fn replace_with_json(path: &Path, json: &serde_json::Value) -> Result<()> {
    replace(path, |mut file| Ok(file.write_all(format!("{json:#}\n").as_bytes())?))
}

/// A hidden folder within `folder`, in which to write several files before any replaces another. It is deleted when
/// dropped.
pub fn staging_in(folder: &Path) -> std::io::Result<tempfile::TempDir> {
    std::fs::create_dir_all(folder)?;
    tempfile::Builder::new().prefix(PARTIAL_PREFIX).tempdir_in(folder)
}

/// Writes a new file beside `path`, and renames it into place once it is on disk.
pub fn replace(path: &Path, write: impl FnOnce(&File) -> Result<()>) -> Result<()> {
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

/// Flushes a folder's entries to disk. Windows can't open a folder as a file.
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
