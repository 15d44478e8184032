//! What data-parallel training needs of a communication library.

use candle_core::{Device, Result, Tensor};

/// Where a process stands in its job.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub rank: usize,
    pub size: usize,
    /// Among the ranks on its machine.
    pub local_rank: usize,
}

impl Place {
    pub const ALONE: Self = Self { rank: 0, size: 1, local_rank: 0 };
}

/// Waits for a sum that is under way, and gives it.
pub type Pending = Box<dyn FnOnce() -> Result<Tensor>>;

/// All ranks must make the same calls in the same order, with arguments of the same sizes.
pub trait Engine {
    fn place(&self) -> Place;

    /// Each rank's `words`, one rank after another.
    fn gather(&self, words: Vec<u64>) -> Result<Vec<u64>>;

    /// The largest that any rank has, for each of `words`.
    fn maximum(&self, words: Vec<u64>) -> Result<Vec<u64>>;

    /// The `bytes` that `rank` gives. Those of the others may have any length.
    fn bytes_from(&self, rank: usize, bytes: Vec<u8>) -> Result<Vec<u8>>;

    /// Overwrites `tensor` with rank 0's.
    fn broadcast(&self, tensor: &Tensor) -> Result<()>;

    /// Begins to sum the ranks' vectors of f32 or f64. `vector` must be all of a storage that nothing else holds.
    fn start_sum(&self, vector: Tensor) -> Result<Pending>;

    /// Whether a sum can begin without making the host wait for `device`.
    fn overlaps(&self, device: &Device) -> bool;

    /// Leaves the job in good order. An engine that is only dropped doesn't, so the launcher ends the other ranks.
    fn finish(self: Box<Self>) -> Result<()>;
}
