//! Pools, resampling, padding and depthwise convolutions: one kernel, in which each channel of an output pixel is a
//! [`Fold`](job::Fold) over that channel of some input pixels.
//!
//! An `axis` says which inputs each output reads, and a `table` lists them. `launch` runs the kernel, as a `job`.

pub mod axis;
pub mod job;
pub mod launch;
pub mod table;
