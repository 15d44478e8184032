//! A save that is complete, but whose files are not all in place yet.
//!
//! One rename turns a save's staging folder into [`PENDING`], and that is the moment at which the save happens. Readers
//! look there first. Moving the files out can be interrupted anywhere, and begun again by the next save.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::disk::{folder_of, if_found, sync, sync_folder};

pub const PENDING: &str = ".pending-save";
/// The subfolder that has the new files, under the paths that they will have.
pub const FILES: &str = "files";
const JOURNAL: &str = "journal.json";

/// Its paths are relative to the folder.
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Journal {
    /// In the order in which they are moved in.
    pub written: Vec<PathBuf>,
    pub removed: BTreeSet<PathBuf>,
    /// Subfolders that get a new name first, by their old one.
    #[serde(default)]
    pub renamed: BTreeMap<PathBuf, PathBuf>,
}

/// Whether a path leads nowhere but into its folder.
pub fn is_inside(path: &Path) -> bool {
    path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

/// [`is_inside`], and not through a link to another folder either.
pub fn stays_within(folder: &Path, name: &Path) -> io::Result<bool> {
    if !is_inside(name) || name.iter().count() == 1 {
        return Ok(is_inside(name));
    }
    let root = folder.canonicalize()?;
    for parent in name.ancestors().skip(1) {
        if if_found(folder.join(parent).canonicalize())?.is_some_and(|parent| !parent.starts_with(&root)) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The folder may be a download, and its journal must not reach other files. Each use asks again, since an earlier
/// step may have moved a link into place.
fn path_within(folder: &Path, name: &Path) -> io::Result<PathBuf> {
    if !stays_within(folder, name)? {
        return Err(damaged(format_args!("{} is outside the folder", name.display())));
    }
    Ok(folder.join(name))
}

fn damaged(cause: impl Display) -> io::Error {
    io::Error::other(format!("{PENDING}/{JOURNAL} is damaged: {cause}"))
}

impl Journal {
    /// An empty one if no save is pending in `folder`.
    pub fn pending_in(folder: &Path) -> io::Result<Self> {
        let Some(text) = if_found(fs::read(folder.join(PENDING).join(JOURNAL)))? else { return Ok(Self::default()) };
        let journal: Self = serde_json::from_slice(&text).map_err(damaged)?;
        let renamed = journal.renamed.iter().flat_map(|(old, new)| [old, new]);
        for name in journal.written.iter().chain(&journal.removed).chain(renamed) {
            path_within(folder, name)?;
        }
        Ok(journal)
    }

    /// Makes the save happen, whose files are all in `staging` and synced.
    pub fn commit(&self, staging: &Path, folder: &Path) -> io::Result<()> {
        let mut file = File::create(staging.join(JOURNAL))?;
        file.write_all(&serde_json::to_vec(self)?)?;
        sync(&file)?;
        self.sync_folders(&staging.join(FILES))?;
        sync_folder(staging)?;
        fs::rename(staging, folder.join(PENDING))
    }

    /// Where the file `name` is. If the save removes it, nothing is there.
    pub fn locate(&self, folder: &Path, name: &Path) -> io::Result<PathBuf> {
        let staged = staged(folder, name);
        let is_staged = self.removed.contains(name) || (!self.written.is_empty() && staged.try_exists()?);
        Ok(if is_staged { staged } else { folder.join(name) })
    }

    /// Puts the pending files in place.
    pub fn finish(&self, folder: &Path) -> io::Result<()> {
        if !folder.join(PENDING).try_exists()? {
            return Ok(());
        }
        sync_folder(folder)?;
        for (old, new) in &self.renamed {
            let (old, new) = (path_within(folder, old)?, path_within(folder, new)?);
            if if_found(new.symlink_metadata())?.is_none() {
                if_found(fs::rename(old, new))?;
                sync_folder(folder)?;
            }
        }
        let mut waiting = Vec::new();
        for name in &self.written {
            if staged(folder, name).try_exists()? {
                waiting.push(name);
            }
        }
        // Other programs don't know of the journal. They may miss a file meanwhile, but must not find a mix. So of the
        // old files only the first stays, until a rename replaces it.
        let replaced = Vec::from_iter(waiting.iter().copied().filter(|name| folder.join(name).exists()));
        if replaced.len() > 1 {
            remove_all(folder, replaced.into_iter().skip(1))?;
            self.sync_folders(folder)?;
        }
        if let Some((last, others)) = waiting.split_last() {
            others.iter().try_for_each(|name| move_in(folder, name))?;
            self.sync_folders(folder)?;
            move_in(folder, last)?;
        }
        self.sync_folders(folder)?;
        remove_all(folder, self.removed.iter())?;
        sync_folder(folder)?;
        fs::remove_dir_all(folder.join(PENDING))
    }

    /// Those within `root` that lead to the written files.
    fn sync_folders(&self, root: &Path) -> io::Result<()> {
        let folders = BTreeSet::from_iter(self.written.iter().flat_map(|name| name.ancestors().skip(1)));
        folders.into_iter().try_for_each(|folder| if_found(sync_folder(&root.join(folder))).map(drop))
    }
}

fn staged(folder: &Path, name: &Path) -> PathBuf {
    folder.join(PENDING).join(FILES).join(name)
}

/// A link is replaced, and not its target, which may be another model's file.
fn move_in(folder: &Path, name: &Path) -> io::Result<()> {
    let target = path_within(folder, name)?;
    fs::create_dir_all(folder_of(&target))?;
    fs::rename(staged(folder, name), target)
}

fn remove_all<'a>(folder: &Path, mut names: impl Iterator<Item = &'a PathBuf>) -> io::Result<()> {
    names.try_for_each(|name| if_found(fs::remove_file(path_within(folder, name)?)).map(drop))
}
