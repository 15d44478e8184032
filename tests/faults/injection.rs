//! Has `strace` kill a save, or fail it, at each of its system calls in turn.

use std::collections::HashMap;
use std::path::Path;
use std::process::{Command, Output};

use anyhow::{Context, Result, ensure};
use tempfile::{NamedTempFile, TempDir};

use crate::saves::{KINDS, Kind, count_files, set_aside_in};

/// Looking for this file marks the start and the end of the save in the trace.
const MARK: &str = "mark-of-the-save";
const FAULTS: [&str; 2] = ["signal=KILL", "error=EIO"];

pub fn save_between_marks(kind: &Kind, folder: &Path) -> Result<()> {
    let _ = Path::new(MARK).exists();
    let result = (kind.save)(folder, 2);
    let _ = Path::new(MARK).exists();
    result
}

fn with_first_save(kind: &Kind) -> Result<TempDir> {
    let folder = tempfile::tempdir()?;
    (kind.save)(folder.path(), 1).map(|()| folder)
}

fn traced_save(kind: &Kind, folder: &Path, expression: &str, trace: &Path) -> Result<Output> {
    let mut strace = Command::new("strace");
    // An error's backtrace would take several times as long as the save.
    strace.env("RUST_BACKTRACE", "0");
    strace.args(["-e", expression, "-o"]).arg(trace).arg(std::env::current_exe()?);
    strace.args(["save", kind.name]).arg(folder).output().context("strace")
}

/// Each call of the save that takes a file, by its name and how many of that name the process has made by then.
fn calls_in(trace: &str) -> Vec<(&str, usize)> {
    let mut counts = HashMap::new();
    let mut is_in_save = false;
    let mut calls = Vec::new();
    for line in trace.lines() {
        let Some((name, _)) = line.split_once('(') else { continue };
        let count = counts.entry(name).and_modify(|count| *count += 1).or_insert(1);
        if line.contains(MARK) {
            is_in_save = !is_in_save;
        } else if is_in_save && name != "mmap" {
            calls.push((name, *count));
        }
    }
    calls
}

/// Gives the version that the folder was left with.
fn inject(kind: &Kind, expression: &str, files_in_a_save: usize) -> Result<u8> {
    let folder = with_first_save(kind)?;
    let output = traced_save(kind, folder.path(), expression, Path::new("/dev/null"))?;
    let version = (kind.read)(folder.path())?;
    ensure!(version == 2 || version == 1 && !output.status.success(), "version {version} after {output:?}");
    ensure!(output.status.code() != Some(101), "a panic: {output:?}");

    (kind.save)(folder.path(), 3)?;
    ensure!((kind.read)(folder.path())? == 3);
    let set_aside = set_aside_in(folder.path()).len();
    if kind.keeps_all {
        ensure!(set_aside == usize::from(version) + 1, "{set_aside} runs were set aside");
    } else {
        // A run that fails to read its last save can't know it for its own, and keeps it.
        ensure!(set_aside <= usize::from(expression.contains("error")), "{set_aside} runs were set aside");
    }
    let count = count_files(folder.path())?;
    ensure!(count == files_in_a_save * (1 + set_aside), "{count} files, with {set_aside} runs set aside");
    Ok(version)
}

pub fn run_all() -> Result<()> {
    for kind in &KINDS {
        let (folder, trace) = (with_first_save(kind)?, NamedTempFile::new()?);
        let output = traced_save(kind, folder.path(), "trace=%file,%desc", trace.path())?;
        ensure!(output.status.success() && (kind.read)(folder.path())? == 2, "{}: {output:?}", kind.name);
        let files_in_a_save = count_files(folder.path())? / (1 + set_aside_in(folder.path()).len());
        let trace = std::fs::read_to_string(trace)?;
        let calls = calls_in(&trace);

        for fault in FAULTS {
            let mut versions = Vec::new();
            // A real `close` frees the file and its lock even when it fails, and an injected failure would not.
            for (name, count) in calls.iter().filter(|(name, _)| *name != "close" || fault.contains("KILL")) {
                let expression = format!("inject={name}:{fault}:when={count}");
                versions.push(
                    inject(kind, &expression, files_in_a_save)
                        .with_context(|| format!("{}: {expression}", kind.name))?,
                );
            }
            let old = versions.iter().filter(|&&version| version == 1).count();
            println!(
                "{}, {fault} at each of {} calls: {old} left the old save, and the rest the new",
                kind.name,
                versions.len()
            );
            ensure!(0 < old && old < versions.len(), "the faults did not take effect");
        }
    }
    Ok(())
}
