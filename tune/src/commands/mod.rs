//! The commands, and the flags that they share.

pub mod eval;
pub mod export;
pub mod generate;
pub mod merge;
pub mod train;

mod setup;
