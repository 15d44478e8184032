//! An outside program that uses every public name of the release at commit 2791aae, the hidden ones too.
//!
//! It is written against that release and is never rewritten. If it stops compiling or passing, the crate has broken
//! its users, and the crate is what must change.
//!
//! Expected values come from mathematics or from PyTorch's documented conventions. Error texts are left free.

#![allow(deprecated, reason = "a deprecated name must still work")]

mod activations;
mod check;
mod checkpoints;
mod configs;
mod formulas;
mod hidden;
mod init;
mod layers;
mod options;
mod random;
mod training;
mod tree;

fn main() -> candle_core::Result<()> {
    let folder = check::Folder::new()?;
    options::run()?;
    activations::run()?;
    random::run()?;
    formulas::run()?;
    init::run()?;
    layers::run()?;
    tree::run()?;
    configs::run(&folder)?;
    checkpoints::run(&folder)?;
    training::run(&folder)?;
    hidden::run()?;
    println!("every released name works");
    Ok(())
}
