//! Moves tensors between the processes of a job.
//!
//! `start` joins the job and gives an `engine`: `mpi` or `nccl`, the libraries. `pack` joins tensors into one message.
//! `ranks` lets an op take part.

mod engine;
#[cfg(feature = "mpi")]
mod mpi;
#[cfg(feature = "nccl")]
mod nccl;
mod pack;
mod ranks;
mod start;
#[cfg(feature = "mpi")]
mod threads;

pub use engine::{Engine, Pending, Place};
pub use pack::pack;
pub use ranks::{Ranks, among, other_ranks};
pub use start::start;
