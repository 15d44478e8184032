//! The CUDA and Metal back ends.
//!
//! [`trace`] records a formula, [`plan`] decides a launch and [`source`] prints its kernel. All three are plain
//! code, shared by the two drivers and by the emulator that tests them without a GPU. The drivers compile each
//! kernel on first use, and keep it in a [`cache`].

pub mod cache;
#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(feature = "metal")]
pub mod metal;
pub mod plan;
pub mod source;
mod trace;

pub use trace::Tracer;
