//! The strips and tiles that a chunk is cut into, and the operands that they are read from.

use std::ops::Range;

use candle_core::{Result, Tensor};

use crate::backend::attention::job::{Attention, Chunk, NAME};
use crate::backend::cpu::matrices::Matrices;
use crate::backend::cpu::simd::InstructionSet;
use crate::tensor::{read_storages, saturating_product};

/// The widest that the microkernel goes.
pub const QUERIES_IN_A_STRIP: usize = 64;
pub const KEYS_IN_A_TILE: usize = 128;
/// Below this many multiplications, one thread is faster.
const PARALLEL_FROM: usize = 1 << 17;

pub fn strips(chunk: &Chunk) -> impl Iterator<Item = Range<usize>> + use<> {
    let end = chunk.queries.end;
    chunk.queries.clone().step_by(QUERIES_IN_A_STRIP).map(move |first| first..end.min(first + QUERIES_IN_A_STRIP))
}

/// They are cut at the same keys in every chunk.
pub fn tiles(chunk: &Chunk) -> impl Iterator<Item = Range<usize>> + use<> {
    let Range { start, end } = chunk.keys;
    let indices = start / KEYS_IN_A_TILE..end.div_ceil(KEYS_IN_A_TILE);
    indices.map(move |index| start.max(index * KEYS_IN_A_TILE)..end.min((index + 1) * KEYS_IN_A_TILE))
}

/// Where `keys` are within `tile`.
pub fn within(tile: &Range<usize>, keys: &Range<usize>) -> Range<usize> {
    keys.start - tile.start..keys.end - tile.start
}

/// What every task reads. The mask has a matrix for each head.
pub struct Operands<'a> {
    pub job: &'a Attention,
    pub query: Matrices<'a>,
    pub key: Matrices<'a>,
    pub value: Matrices<'a>,
    pub mask: Option<Matrices<'a>>,
    pub instructions: InstructionSet,
}

impl Operands<'_> {
    /// Calls `run` while the job's storages, and those of `others`, are locked for reading.
    pub fn with<T>(
        job: &Attention,
        others: &[&Tensor],
        run: impl FnOnce(&Operands, &[Matrices]) -> Result<T>,
    ) -> Result<T> {
        let scores = job.dims_with(job.queries(), job.keys());
        let mask = job.mask.as_ref().map(|mask| mask.broadcast_as(scores)).transpose()?;
        let mut tensors: Vec<&Tensor> = [&job.query, &job.key, &job.value].into_iter().chain(&mask).collect();
        let first_other = tensors.len();
        tensors.extend(others);
        let guards = read_storages(&tensors);
        let matrices = |index: usize| Matrices::reading(NAME, tensors[index], &guards[index]);
        let others: Vec<Matrices> = (first_other..tensors.len()).map(matrices).collect::<Result<_>>()?;
        let operands = Operands {
            job,
            query: matrices(0)?,
            key: matrices(1)?,
            value: matrices(2)?,
            mask: mask.as_ref().map(|_| matrices(3)).transpose()?,
            instructions: InstructionSet::current()?,
        };
        run(&operands, &others)
    }

    pub fn is_parallel(&self) -> bool {
        // A short strip takes as long as a vector of queries.
        let queries = self.job.queries().max(self.instructions.lanes());
        let sizes = [self.job.heads(), queries, self.job.keys(), self.job.size()];
        saturating_product(sizes) >= PARALLEL_FROM
    }
}
