//! All that a training run needs to go on, saved and resumed as one. `docs/checkpoints.md` describes its folder.
//!
//! `state` has [`Run`], and `stored` reads one. `files` decides what a save replaces, `base` what it leaves out of a
//! model with adapters, and `divergence` whether it is worth keeping.

mod base;
mod divergence;
mod files;
mod state;
mod stored;

pub use state::Run;
