//! The forward pass. A task takes one chunk of one head through all its keys.

use std::ops::Range;

use candle_core::{DType, Device, Layout, Result};

use super::block::Block;
use super::masking::{Masking, Place};
use super::passes::{OnlineSoftmax, Running};
use super::tiling::{Operands, strips, tiles, within};
use crate::backend::attention::job::{Attention, Chunk, NAME};
use crate::backend::cpu::matrices::Matrices;
use crate::backend::cpu::microkernel::Start;
use crate::backend::cpu::stage::Tile;
use crate::backend::cpu::threads;
use crate::formula::share_of;
use crate::tensor::{Fresh, Unwritten};

/// The output, and statistics of shape `(heads, 2, queries)`. The job must have scores.
///
/// Those are each query's largest score, and its softmax's normaliser. A single log-sum-exp would lose the
/// normaliser beside a mask of `f32::MIN`.
pub fn attend(job: &Attention) -> Result<[Fresh; 2]> {
    let nesting = job.output_nesting();
    let statistics_layout = Layout::contiguous((job.heads(), 2, job.queries()));
    let mut output = Unwritten::new(nesting.stored_dims(&job.output_dims()).into(), DType::F32, &Device::Cpu)?;
    let mut statistics = Unwritten::new(statistics_layout.shape().clone(), DType::F32, &Device::Cpu)?;
    Operands::with(job, &[], |operands, _| {
        let mut output_storage = output.storage_mut();
        let mut statistics_storage = statistics.storage_mut();
        let output = Matrices::writing(NAME, &nesting.layout(&job.output_dims()), DType::F32, &mut output_storage)?;
        let statistics = Matrices::writing(NAME, &statistics_layout, DType::F32, &mut statistics_storage)?;
        threads::parallel_for(NAME, job.heads() * job.chunk_count(), operands.is_parallel(), &|tasks| {
            let mut worker = Worker::new(operands);
            for task in tasks {
                let head = task / job.chunk_count();
                let chunk = job.chunk(task % job.chunk_count());
                worker.attend(head, &chunk);
                // SAFETY: each chunk of each head belongs to one task.
                unsafe { worker.finish(&chunk, output.matrix(head), statistics.matrix(head)) };
            }
        })
    })?;
    // SAFETY: the chunks cover the queries.
    Ok(unsafe { [output.assume_written(), statistics.assume_written()] })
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
        Self {
            operands,
            masking: Masking::new(operands),
            strips: Vec::new(),
            key: Block::default(),
            value: Block::default(),
            scores: Block::default(),
            by_query: Block::default(),
        }
    }

    fn attend(&mut self, head: usize, chunk: &Chunk) {
        let Operands { job, instructions, .. } = *self.operands;
        let strip_count = self.begin(head, chunk);
        let key_head = head / job.heads_in_a_group();
        for tile in tiles(chunk) {
            // SAFETY: they are parts of the operands' matrices.
            unsafe {
                self.key.load(self.operands.key.matrix(key_head).with_rows(tile.clone()), instructions);
                self.value.load(self.operands.value.matrix(key_head).with_rows(tile.clone()), instructions);
            }
            for Strip { queries, scaled_query, sums, running } in &mut self.strips[..strip_count] {
                let place = Place { head, chunk, queries: queries.clone(), keys: tile.clone() };
                let Some(place) = self.masking.enter(place) else { continue };
                let keys = within(&tile, &place.keys);

                let scores = self.scores.resize(keys.len(), queries.len());
                self.key.with_rows(keys.clone()).multiply(scaled_query, Start::Zero, scores, instructions);
                self.masking.mask(&place, &mut self.scores);
                instructions.run(OnlineSoftmax { scores: &mut self.scores, running });
                self.masking.drop_some(&mut self.scores);
                let earlier = Start::OutputTimes(&running.correction);
                let values = self.value.with_rows(keys).transposed();
                values.multiply(&self.scores, earlier, sums.values_mut(), instructions);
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
            unsafe { self.by_query.load(self.operands.query.matrix(head).with_rows(queries.clone()), instructions) };
            self.by_query.scale(job.scale as f32);
            strip.scaled_query.transpose(&self.by_query, instructions);
            strip.sums.resize(job.value_size(), queries.len()).fill(0.0);
            strip.running = Running::START;
            strip.queries = queries;
        }
        count
    }

    /// # Safety
    /// The chunk's rows of `output`, and its columns of `statistics`, must be writable.
    unsafe fn finish(&mut self, chunk: &Chunk, output: Tile, statistics: Tile) {
        let instructions = self.operands.instructions;
        for (Strip { sums, running, .. }, queries) in self.strips.iter_mut().zip(strips(chunk)) {
            let mut shares = running.total.map(|total| share_of(f64::from(total)) as f32);
            self.by_query.transpose(sums, instructions);
            for (row, share) in self.by_query.values_mut().chunks_mut(output.columns).zip(shares) {
                row.iter_mut().for_each(|value| *value *= share);
            }
            let statistics = statistics.with_columns(queries.clone());
            // SAFETY: passed on to the caller, and each source has at least the values of its tile.
            unsafe {
                output.with_rows(queries).scatter(self.by_query.as_mut_ptr(), instructions);
                statistics.with_rows(0..1).scatter(running.max.as_mut_ptr(), instructions);
                statistics.with_rows(1..2).scatter(shares.as_mut_ptr(), instructions);
            }
        }
    }
}
