//! Data-parallel training on several processes, GPUs or machines, as PyTorch's `DistributedDataParallel` has it.
//!
//! With the `mpi` or `nccl` feature, `mpirun` or `srun` starts the ranks. Without, the same program runs as one
//! process. Start at [`run`] and [`Replica`].

// A `replica` starts from rank 0's model by `align`, and sums gradients in `buckets`. `agreement` checks each exchange
// first.

mod agreement;
mod align;
pub(crate) mod buckets;
mod local_loss;
mod replica;
mod sampler;
mod world;

pub use local_loss::LocalLoss;
pub use replica::Replica;
pub use sampler::Sampler;
pub use world::{World, run};

pub use crate::layer::convert_sync_batchnorm;
