//! The one way in which files are saved: as a set, of which a reader finds all the old or all the new.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use candle_core::{Result, bail};

use super::disk::{folder_of, if_found, sync, sync_folder};
use super::folder::Folder;
use super::journal::{FILES, Journal, PENDING, stays_within};
use super::run_files::NeededFiles;
use super::staging::Staging;
use crate::config::quoted;

/// New files for a folder. Nothing there changes before [`commit`](Self::commit).
pub struct FileSet {
    staging: Staging,
    folder: Folder,
    changes: Journal,
}

impl FileSet {
    /// Makes the folder if it is missing. No other set begins there until this one has ended.
    pub fn begin(folder: &Path) -> Result<Self> {
        if folder.as_os_str().is_empty() {
            bail!("the path of the folder is empty; write \".\" for the current one")
        }
        fs::create_dir_all(folder)?;
        Self::within(Folder::open_to_write(folder)?)
    }

    /// Saves a set of one file. If `path` is a link, it stays one, and its target is replaced.
    pub fn save_one(path: &Path, write: impl FnOnce(&File) -> Result<()>) -> Result<()> {
        let (folder, name) = split(path)?;
        if folder.join(PENDING).try_exists()? {
            // Finished later, it would undo this save.
            Folder::open_to_write(folder)?;
        }
        if if_found(path.metadata())?.is_some_and(|old| !old.is_file()) {
            bail!("not a regular file; give the name of a file to write")
        }
        if path.is_symlink() {
            return Self::save_one(&folder.join(path.read_link()?), write);
        }
        // One rename needs no lock, so saves of different files in a folder don't wait for each other.
        let mut set = Self::within(Folder::unlocked(folder))?;
        set.write(name, write)?;
        set.commit()
    }

    fn within(folder: Folder) -> Result<Self> {
        Ok(Self { staging: Staging::within(folder.path())?, folder, changes: Journal::default() })
    }

    /// The folder, as it is without these files.
    pub fn folder(&self) -> &Folder {
        &self.folder
    }

    /// Adds a file, with the permissions of any that it replaces. Add last the one that makes the others usable.
    pub fn write(&mut self, name: impl AsRef<Path>, write: impl FnOnce(&File) -> Result<()>) -> Result<()> {
        let name = name.as_ref();
        let file = File::create_new(self.stage(name)?)?;
        if let Some(old) = if_found(self.folder.path().join(name).metadata())? {
            if old.is_dir() {
                bail!("{} is a folder", name.display())
            }
            file.set_permissions(old.permissions())?;
        }
        write(&file)?;
        Ok(sync(&file)?)
    }

    fn write_bytes(&mut self, name: impl AsRef<Path>, bytes: &[u8]) -> Result<()> {
        self.write(name, |mut file| Ok(file.write_all(bytes)?))
    }

    /// Adds the files that a user has named. None may be in a subfolder, where a reader would not find the journal.
    pub fn write_users_files(&mut self, files: &BTreeMap<String, Vec<u8>>) -> Result<()> {
        for (name, bytes) in files {
            if Path::new(name).file_name().is_none_or(|bare| bare != name.as_str()) || name == PENDING {
                bail!("{} is not the name of a file within the folder itself", quoted(name))
            }
            self.write_bytes(name, bytes)?;
        }
        Ok(())
    }

    /// JSON for people to read.
    pub fn write_json(&mut self, name: &str, json: &serde_json::Value) -> Result<()> {
        self.write_bytes(name, format!("{json:#}\n").as_bytes())
    }

    /// Adds a hard link to the folder's file `original`, or a copy where the file system has none.
    pub fn link(&mut self, original: &Path, name: &Path) -> Result<()> {
        let original = self.folder.path().join(original).canonicalize()?;
        let staged = self.stage(name)?;
        if fs::hard_link(&original, &staged).is_err() {
            fs::copy(&original, &staged)?;
            sync(&File::open(staged)?)?;
        }
        Ok(())
    }

    /// Removes a file of the folder, unless the set has a new one of that name.
    pub fn remove(&mut self, name: impl AsRef<Path>) {
        self.changes.removed.insert(name.as_ref().into());
    }

    /// Gives a subfolder a name that is free, before any file of the set goes in under its old one.
    pub fn rename(&mut self, old: impl AsRef<Path>, new: impl AsRef<Path>) {
        self.changes.renamed.insert(old.as_ref().into(), new.as_ref().into());
    }

    fn staged(&self, name: &Path) -> PathBuf {
        self.staging.path().join(FILES).join(name)
    }

    fn stage(&mut self, name: &Path) -> Result<PathBuf> {
        if !stays_within(self.folder.path(), name)? {
            bail!(
                "{} is behind a link that leads out of the folder, so it can't be saved with the rest",
                name.display()
            )
        }
        let staged = self.staged(name);
        if staged.try_exists()? {
            bail!("the save has two files named {name:?}")
        }
        fs::create_dir_all(folder_of(&staged))?;
        self.changes.written.push(name.into());
        Ok(staged)
    }

    /// Makes all the changes, or none. It refuses to spoil a run that the folder holds.
    pub fn commit(mut self) -> Result<()> {
        self.drop_needless_changes()?;
        let needed = NeededFiles::of(&self.folder)?;
        self.changes.removed.iter().try_for_each(|name| needed.check_spares(name))?;
        for name in &self.changes.written {
            if let Err(refusal) = needed.check_spares(name)
                && !self.is_unchanged(name)?
            {
                return Err(refusal);
            }
        }
        self.apply()
    }

    /// [`commit`](Self::commit), for a set that is a whole run.
    pub fn commit_run(mut self) -> Result<()> {
        self.drop_needless_changes()?;
        self.apply()
    }

    /// A config seldom changes from save to save. Without it, one rename often replaces all that needs it.
    fn drop_needless_changes(&mut self) -> io::Result<()> {
        for name in std::mem::take(&mut self.changes.removed) {
            if !self.staged(&name).try_exists()? {
                self.changes.removed.insert(name);
            }
        }
        let is_alone = self.changes.written.len() == 1;
        for name in std::mem::take(&mut self.changes.written) {
            if is_alone || !self.is_unchanged(&name)? {
                self.changes.written.push(name);
            }
        }
        Ok(())
    }

    fn is_unchanged(&self, name: &Path) -> io::Result<bool> {
        let is_moving_away = self.changes.renamed.keys().any(|subfolder| name.starts_with(subfolder));
        Ok(!is_moving_away && have_same_bytes(&self.staged(name), &self.folder.path().join(name))?)
    }

    fn apply(self) -> Result<()> {
        let folder = self.folder.path();
        if let [name] = &self.changes.written[..]
            && self.changes.removed.is_empty()
            && self.changes.renamed.is_empty()
            && name.iter().count() == 1
        {
            fs::rename(self.staged(name), folder.join(name))?;
            return Ok(sync_folder(folder)?);
        }
        self.changes.commit(self.staging.path(), folder)?;
        if let Err(cause) = self.changes.finish(folder) {
            bail!("{cause}; the new save loads, but some of it is in {PENDING} until the next save there")
        }
        Ok(())
    }
}

/// The folder and the name of a file that is to be saved.
pub fn split(path: &Path) -> Result<(&Path, &Path)> {
    let folder = folder_of(path);
    match path.file_name() {
        _ if !folder.is_dir() => bail!("its folder does not exist"),
        Some(name) => Ok((folder, Path::new(name))),
        None => bail!("not a regular file; give the name of a file to write"),
    }
}

fn have_same_bytes(new: &Path, old: &Path) -> io::Result<bool> {
    let length = new.metadata()?.len();
    if if_found(old.symlink_metadata())?.is_none_or(|old| !old.is_file() || old.len() != length) {
        return Ok(false);
    }
    let (mut new, mut old) = (BufReader::new(File::open(new)?), BufReader::new(File::open(old)?));
    loop {
        let (new_bytes, old_bytes) = (new.fill_buf()?, old.fill_buf()?);
        let count = new_bytes.len().min(old_bytes.len());
        if count == 0 || new_bytes[..count] != old_bytes[..count] {
            return Ok(count == 0);
        }
        new.consume(count);
        old.consume(count);
    }
}
