//! A GPU that is acted out on CPU tensors: by the emulator, or by a rehearsal that only compiles.

mod acting;
#[cfg(test)]
pub mod emulator;
mod product;
mod rehearsal;

pub use acting::run;
pub use product::product;
pub use rehearsal::rehearse;
