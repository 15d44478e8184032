//! An outside program that uses every released public name, the hidden ones too.
//!
//! Each release adds files to it, which are never rewritten. If it stops compiling or passing, the crate has broken
//! its users, and the crate is what must change.
//!
//! Expected values come from mathematics or from PyTorch's documented conventions. Error texts are left free.

#![allow(deprecated, reason = "a deprecated name must still work")]

mod activations;
mod autograd;
mod check;
mod checkpoints;
mod configs;
mod formulas;
mod hidden;
mod hooks;
mod hub_activations;
mod init;
mod layers;
mod losses;
mod making;
mod members;
mod optimisers;
mod options;
mod parallel;
mod pretrained;
mod random;
mod sequences;
mod settings;
mod spatial;
mod training;
mod tree;

fn main() -> candle_core::Result<()> {
    // A job must start before any tensor op.
    parallel::run()?;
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
    settings::run()?;
    hub_activations::run()?;
    spatial::run()?;
    sequences::run()?;
    losses::run()?;
    optimisers::run(&folder)?;
    pretrained::run(&folder)?;
    members::run()?;
    autograd::run()?;
    hooks::run()?;
    println!("every released name works");
    Ok(())
}
