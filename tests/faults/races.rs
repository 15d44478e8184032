//! Two processes save to one folder, while a third reads it.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::saves::{KINDS, Kind, count_files};
use crate::this_program;

const SAVES: usize = 30;

pub fn keep_saving(kind: &Kind, folder: &Path, version: u8) -> Result<()> {
    (0..SAVES).try_for_each(|_| (kind.save)(folder, version))
}

fn race(kind: &Kind) -> Result<usize> {
    let folder = tempfile::tempdir()?;
    (kind.save)(folder.path(), 1)?;
    let start = |version| Ok(this_program()?.args(["race", kind.name]).arg(folder.path()).arg(version).spawn()?);
    let mut writers = ["2", "3"].map(start).into_iter().collect::<Result<Vec<_>>>()?;
    let mut reads = 0;
    for writer in &mut writers {
        while writer.try_wait()?.is_none() {
            (kind.read_at_once)(folder.path())?;
            reads += 1;
        }
        ensure!(writer.wait()?.success(), "a save failed");
    }
    ensure!((kind.read)(folder.path())? > 1);
    count_files(folder.path())?;
    Ok(reads)
}

pub fn run_all() -> Result<()> {
    for kind in &KINDS {
        let reads = race(kind).context(kind.name)?;
        println!("{}: two writers, and {reads} reads meanwhile", kind.name);
    }
    Ok(())
}
