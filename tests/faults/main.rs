//! Saves that are killed or fail at each system call, writers that race, and inputs that don't fit in memory.
//!
//! It starts itself as the process under test, and needs Linux and `strace`.

mod injection;
mod limits;
mod races;
mod saves;

use std::path::Path;
use std::process::Command;

use anyhow::{Result, bail};

fn this_program() -> Result<Command> {
    Ok(Command::new(std::env::current_exe()?))
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        [] => {
            limits::run_all()?;
            races::run_all()?;
            injection::run_all()
        }
        ["save", kind, folder] => injection::save_between_marks(saves::named(kind)?, Path::new(folder)),
        ["race", kind, folder, version] => races::keep_saving(saves::named(kind)?, Path::new(folder), version.parse()?),
        ["limit", name] => limits::run(name),
        _ => bail!("it takes no arguments"),
    }
}
