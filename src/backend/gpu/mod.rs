//! The CUDA and Metal back ends.
//!
//! [`trace`] records a formula, [`plan`] decides a launch and [`source`] prints its kernel. All three are plain
//! code, shared by the two drivers and by the emulator that tests them without a GPU.

mod cache;
#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(test)]
pub mod emulator;
#[cfg(feature = "metal")]
pub mod metal;
mod plan;
pub mod rehearsal;
pub mod source;
pub mod stand_in;
mod trace;

pub use plan::Dialect;
pub use trace::Tracer;
