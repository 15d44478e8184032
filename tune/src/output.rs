//! The folder that a command writes. Nothing that was in it is ever lost.

use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::console::Console;
use crate::pretrained::{ADAPTER_CONFIG, CONFIG, Pretrained, TOKENIZER_FILES, WEIGHTS};
use crate::record::{RECORD, Record};

pub const RUN: &str = "run";
pub const METRICS: &str = "metrics.jsonl";
pub const PLOT: &str = "loss.svg";
const RESULTS: [&str; 7] = [RUN, METRICS, PLOT, CONFIG, WEIGHTS, ADAPTER_CONFIG, "adapter_model.safetensors"];

/// Refuses a folder that holds anything, unless it has this program's record. It also refuses the folder of the `base` or
/// of the `adapter`, which a resumed run reads again.
pub fn check(folder: &Path, base: &Pretrained, adapter: Option<&Path>) -> Result<()> {
    let name = folder.display();
    let is_same =
        |other: &Path| other.canonicalize().is_ok_and(|other| folder.canonicalize().is_ok_and(|it| it == other));
    ensure!(!is_same(base.folder.path()), "{name} is the model; give another --out");
    ensure!(!adapter.is_some_and(is_same), "{name} is the adapter; give another --out");
    ensure!(
        is_empty(folder)? || folder.join(RECORD).is_file(),
        "{name} has files that candle-tune didn't write; give another --out"
    );
    Ok(())
}

/// Whether there is no such folder, or nothing in it.
pub fn is_empty(folder: &Path) -> Result<bool> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(true),
        entries => entries.with_context(|| format!("--out {}", folder.display()))?,
    };
    // The Finder leaves that file in any folder that it shows.
    Ok(entries.flatten().all(|entry| entry.file_name() == ".DS_Store"))
}

/// A folder whose record is locked, so that no other process of this program writes there meanwhile.
pub struct Output {
    folder: PathBuf,
    record: File,
}

impl Output {
    /// Goes on with what is in the folder.
    pub fn lock(folder: &Path) -> Result<Self> {
        let open = || {
            fs::create_dir_all(folder)?;
            File::options().append(true).create(true).open(folder.join(RECORD))
        };
        let record = open().with_context(|| folder.display().to_string())?;
        // A file system that has no locks gives another error, and is used without.
        if let Err(TryLockError::WouldBlock) = record.try_lock() {
            bail!("another candle-tune is writing to {}", folder.display())
        }
        Ok(Self { folder: folder.into(), record })
    }

    /// Starts the folder afresh with the base's tokenizer. Earlier results move to a subfolder.
    pub fn create(folder: &Path, base: &Pretrained, record: &Record, console: &Console) -> Result<Self> {
        // It may have changed while the model loaded.
        check(folder, base, None)?;
        let files = base.tokenizer_files()?;
        let mut output = Self::lock(folder)?;
        let mut fill = || -> Result<()> {
            if let Some(previous) = output.set_aside()? {
                console.note(format_args!("the earlier results are now in {}", previous.display()));
            }
            output.record.set_len(0)?;
            writeln!(output.record, "{}", serde_json::to_string_pretty(record)?)?;
            output.record.sync_all()?;
            files.iter().try_for_each(|(name, bytes)| Ok(fs::write(folder.join(name), bytes)?))
        };
        fill().with_context(|| folder.display().to_string())?;
        Ok(output)
    }

    /// The subfolder opens and resumes as the folder did. Files of the user's stay where they are.
    fn set_aside(&self) -> Result<Option<PathBuf>> {
        let is_there = |path: &Path| path.symlink_metadata().is_ok();
        let mut names = [&RESULTS[..], &TOKENIZER_FILES].concat();
        names.retain(|name| is_there(&self.folder.join(name)));
        if names.is_empty() {
            return Ok(None);
        }
        let mut numbered = (1..).map(|number| self.folder.join(format!("previous-{number}")));
        let previous = numbered.find(|path| !is_there(path)).expect("one is free");
        fs::create_dir(&previous)?;
        fs::copy(self.folder.join(RECORD), previous.join(RECORD))?;
        for name in names {
            fs::rename(self.folder.join(name), previous.join(name))?;
        }
        Ok(Some(previous))
    }
}
