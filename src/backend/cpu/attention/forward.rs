//! The forward pass. A task takes one chunk of one head through all its keys.

use std::ops::Range;
use std::sync::OnceLock;

use candle_core::{DType, Device, Result};

use super::block::Block;
use super::masking::{Masking, Place};
use super::passes::{Running, Weigh};
use super::tiling::{Operands, strips, tiles, within};
use crate::backend::attention::job::{Attention, Chunk, NAME};
use crate::backend::cpu::matrices::Matrices;
use crate::backend::cpu::microkernel::Start;
use crate::backend::cpu::stage::Tile;
use crate::backend::cpu::threads;
use crate::formula::share_of;
use crate::tensor::{Fresh, Unwritten};

/// A query's largest score, and what turns its weights into shares. One logarithm for both would lose the second
/// beside a mask of `f32::MIN`.
#[derive(Clone, Copy)]
pub struct RowStatistic {
    pub max: f32,
    pub share: f32,
}

/// Those of each chunk of each head.
pub struct RowStatistics(Vec<OnceLock<Vec<RowStatistic>>>);

impl RowStatistics {
    pub(super) fn of(&self, job: &Attention, head: usize, chunk: usize) -> &[RowStatistic] {
        self.0[head * job.chunk_count() + chunk].get().expect("every task has run")
    }
}

/// The job must have scores.
pub fn attend(job: &Attention) -> Result<(Fresh, RowStatistics)> {
    let nesting = job.output_nesting();
    let mut output = Unwritten::new(nesting.stored_dims(&job.output_dims()).into(), DType::F32, &Device::Cpu)?;
    let statistics = Vec::from_iter((0..job.heads() * job.chunk_count()).map(|_| OnceLock::new()));
    Operands::with(job, |operands| {
        let mut storage = output.storage_mut();
        let outputs = Matrices::writing(NAME, &nesting.layout(&job.output_dims()), DType::F32, &mut storage)?;
        threads::spread(NAME, statistics.len(), operands.is_parallel(), &|tasks| {
            let mut worker = Worker::new(operands);
            for task in tasks {
                let head = task / job.chunk_count();
                let chunk = job.chunk(task % job.chunk_count());
                worker.attend(head, &chunk);
                // SAFETY: each chunk of each head belongs to one task.
                statistics[task].get_or_init(|| unsafe { worker.finish(&chunk, outputs.at(head)) });
            }
        })
    })?;
    // SAFETY: the chunks cover the queries.
    Ok((unsafe { output.assume_written() }, RowStatistics(statistics)))
}

/// Its blocks have a column for each query.
struct Strip {
    queries: Range<usize>,
    scaled_query: Block,
    /// The values so far, by their weights.
    sums: Block,
    running: Running,
}

struct Worker<'a> {
    operands: &'a Operands<'a>,
    masking: Masking<'a>,
    strips: Vec<Strip>,
    key: Block,
    value: Block,
    scores: Block,
    /// Values on their way to or from being transposed.
    by_query: Block,
}

impl<'a> Worker<'a> {
    fn new(operands: &'a Operands<'a>) -> Self {
        let [key, value, scores, by_query] = Default::default();
        Self { operands, masking: Masking::new(operands), strips: Vec::new(), key, value, scores, by_query }
    }

    fn attend(&mut self, head: usize, chunk: &Chunk) {
        let Operands { job, instructions, .. } = *self.operands;
        let strip_count = self.begin(head, chunk);
        let key_head = head / job.heads_in_a_group();
        for tile in tiles(chunk) {
            // SAFETY: they are parts of the operands' matrices.
            unsafe {
                self.key.load(self.operands.key.at(key_head).with_rows(tile.clone()), instructions);
                self.value.load(self.operands.value.at(key_head).with_rows(tile.clone()), instructions);
            }
            for Strip { queries, scaled_query, sums, running } in &mut self.strips[..strip_count] {
                let place = Place { head, chunk, queries: queries.clone(), keys: tile.clone() };
                let Some(place) = self.masking.enter(place) else { continue };
                let keys = within(&tile, &place.keys);

                let scores = self.scores.resize(keys.len(), queries.len());
                self.key.with_rows(keys.clone()).multiply(scaled_query, Start::Zero, scores, instructions);
                self.masking.mask(&place, &mut self.scores);
                instructions.run(Weigh { scores: &mut self.scores, running });
                self.masking.drop_some(&mut self.scores);
                let earlier = Start::OutputTimes(&running.correction);
                self.value.with_rows(keys).transposed().multiply(
                    &self.scores,
                    earlier,
                    sums.values_mut(),
                    instructions,
                );
            }
        }
    }

    /// Loads the chunk's strips, and gives their number.
    fn begin(&mut self, head: usize, chunk: &Chunk) -> usize {
        let Operands { job, instructions, .. } = *self.operands;
        let count = strips(chunk).count();
        self.strips.resize_with(count.max(self.strips.len()), || Strip {
            queries: 0..0,
            scaled_query: Block::default(),
            sums: Block::default(),
            running: Running::START,
        });
        for (strip, queries) in self.strips.iter_mut().zip(strips(chunk)) {
            // SAFETY: it is a part of one of the query's matrices.
            unsafe { self.by_query.load(self.operands.query.at(head).with_rows(queries.clone()), instructions) };
            self.by_query.scale(job.scale as f32);
            strip.scaled_query.transpose(&self.by_query);
            strip.sums.resize(job.value_size(), queries.len()).fill(0.0);
            strip.running = Running::START;
            strip.queries = queries;
        }
        count
    }

    /// # Safety
    /// The chunk's rows of `output` must be writable.
    unsafe fn finish(&mut self, chunk: &Chunk, output: Tile) -> Vec<RowStatistic> {
        let mut statistics = Vec::with_capacity(chunk.queries.len());
        for (Strip { sums, running, .. }, queries) in self.strips.iter().zip(strips(chunk)) {
            self.by_query.transpose(sums);
            for (index, row) in self.by_query.values_mut().chunks_mut(output.columns).enumerate() {
                let share = share_of(f64::from(running.total[index])) as f32;
                row.iter_mut().for_each(|value| *value *= share);
                statistics.push(RowStatistic { max: running.max[index], share });
            }
            // SAFETY: passed on to the caller, and the block has the shape of those rows.
            unsafe { output.with_rows(queries).scatter(self.by_query.as_mut_ptr(), self.operands.instructions) };
        }
        statistics
    }
}
