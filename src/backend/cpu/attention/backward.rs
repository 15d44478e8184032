//! The backward pass, which computes each tile's weights again.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};

use super::block::Block;
use super::masking::{Masking, Place};
use super::passes::{Differentiate, DotColumns, WholeRows};
use super::schedule::{Schedule, Task};
use super::tiling::{Operands, QUERIES_IN_A_STRIP, strips, tiles, within};
use crate::backend::attention::job::{Attention, Chunk, NAME};
use crate::backend::cpu::matrices::Matrices;
use crate::backend::cpu::microkernel::Start;
use crate::backend::cpu::threads;
use crate::tensor::with_storages_mut;

/// Adds to the gradients of the query, the key and the value, where there are such. Each is in f32 and in storage of
/// its own, with contiguous rows. `output` and `statistics` are the forward pass's, the first in its logical shape.
pub fn add_attention_gradients(
    job: &Attention,
    [output, statistics]: [&Tensor; 2],
    grad: &Tensor,
    sums: [Option<&Tensor>; 3],
) -> Result<()> {
    with_storages_mut(&Vec::from_iter(sums.into_iter().flatten()), Vec::new(), &|storages| {
        let mut storages = storages.iter_mut();
        let [by_query, by_key, by_value] =
            sums.map(|sum| Some(Matrices::writing(NAME, sum?.layout(), DType::F32, storages.next()?)));
        Operands::with(job, &[statistics, output, grad], |operands, others| {
            let pass = Pass {
                operands,
                statistics: &others[0],
                output: &others[1],
                grad: &others[2],
                by_query: by_query.transpose()?,
                by_key: by_key.transpose()?,
                by_value: by_value.transpose()?,
            };
            pass.run()
        })
    })
}

/// What all tasks share.
struct Pass<'a> {
    operands: &'a Operands<'a>,
    statistics: &'a Matrices<'a>,
    output: &'a Matrices<'a>,
    grad: &'a Matrices<'a>,
    by_query: Option<Matrices<'a>>,
    by_key: Option<Matrices<'a>>,
    by_value: Option<Matrices<'a>>,
}

impl Pass<'_> {
    fn run(&self) -> Result<()> {
        let schedule = Schedule::new(self.operands.job);
        (0..schedule.rounds()).try_for_each(|round| {
            threads::parallel_for(NAME, schedule.tasks_in_a_round(), self.operands.is_parallel(), &|tasks| {
                let mut worker = Worker::new(self);
                // SAFETY: the tasks of a round share no query and no key.
                tasks.for_each(|index| unsafe { worker.run(schedule.task(round, index)) });
            })
        })
    }
}

/// A block with a row for each query, and its transpose.
#[derive(Default)]
struct BothWays {
    rows: Block,
    columns: Block,
}

struct Strip {
    queries: Range<usize>,
    scaled_query: BothWays,
    grad: BothWays,
    whole_rows: WholeRows,
    /// With a column for each query, and not yet scaled.
    by_query: Block,
}

impl Strip {
    fn new() -> Self {
        let zeros = [0.0; QUERIES_IN_A_STRIP];
        Self {
            queries: 0..0,
            scaled_query: BothWays::default(),
            grad: BothWays::default(),
            whole_rows: WholeRows { max: zeros, share: zeros, mean_gradient: zeros },
            by_query: Block::default(),
        }
    }
}

struct Worker<'a> {
    pass: &'a Pass<'a>,
    masking: Masking<'a>,
    strips: Vec<Strip>,
    key: Block,
    value: Block,
    by_key: Block,
    by_value: Block,
    /// First the scores, and then the weights.
    weights: Block,
    /// First the gradient of the weights, and then that of the scores.
    by_scores: Block,
    spare: Block,
}

impl<'a> Worker<'a> {
    fn new(pass: &'a Pass<'a>) -> Self {
        Self {
            pass,
            masking: Masking::new(pass.operands),
            strips: Vec::new(),
            key: Block::default(),
            value: Block::default(),
            by_key: Block::default(),
            by_value: Block::default(),
            weights: Block::default(),
            by_scores: Block::default(),
            spare: Block::default(),
        }
    }

    /// # Safety
    /// No other thread may have the gradients of the task's queries or keys.
    unsafe fn run(&mut self, task: Task) {
        let job = self.pass.operands.job;
        for (head, chunk_index) in task.chunks() {
            let chunk = job.chunk(chunk_index);
            let mut tiles = tiles(&chunk).filter(|tile| task.has_tile(tile)).peekable();
            if tiles.peek().is_none() {
                continue;
            }
            let strip_count = self.begin(head, &chunk);
            for tile in tiles {
                // SAFETY: passed on to the caller.
                unsafe { self.run_tile(head, &chunk, tile, strip_count) };
            }
            let Some(sum) = &self.pass.by_query else { continue };
            for strip in &self.strips[..strip_count] {
                self.spare.transpose(&strip.by_query, self.pass.operands.instructions);
                self.spare.scale(job.scale as f32);
                // SAFETY: passed on to the caller.
                unsafe { self.spare.add_to(sum.matrix(head).with_rows(strip.queries.clone())) };
            }
        }
    }

    /// Loads the chunk's strips, and gives their number.
    fn begin(&mut self, head: usize, chunk: &Chunk) -> usize {
        let Pass { operands, statistics, output, grad, .. } = self.pass;
        let Operands { job, instructions, .. } = **operands;
        let count = strips(chunk).count();
        self.strips.resize_with(count.max(self.strips.len()), Strip::new);
        for (strip, queries) in self.strips.iter_mut().zip(strips(chunk)) {
            let WholeRows { max, share, mean_gradient } = &mut strip.whole_rows;
            let statistics = statistics.matrix(head).with_columns(queries.clone());
            // SAFETY: they are parts of the tensors' matrices.
            unsafe {
                statistics.with_rows(0..1).gather(max.as_mut_ptr(), instructions);
                statistics.with_rows(1..2).gather(share.as_mut_ptr(), instructions);
                strip.scaled_query.rows.load(operands.query.matrix(head).with_rows(queries.clone()), instructions);
                strip.grad.rows.load(grad.matrix(head).with_rows(queries.clone()), instructions);
                self.spare.load(output.matrix(head).with_rows(queries.clone()), instructions);
            }
            strip.scaled_query.rows.scale(job.scale as f32);
            for BothWays { rows, columns } in [&mut strip.scaled_query, &mut strip.grad] {
                columns.transpose(rows, instructions);
            }
            // The weights' block is free until the first tile.
            let output = &mut self.weights;
            output.transpose(&self.spare, instructions);
            instructions.run(DotColumns { left: output, right: &strip.grad.columns, dots: mean_gradient });
            strip.by_query.resize(job.size(), queries.len()).fill(0.0);
            strip.queries = queries;
        }
        count
    }

    /// # Safety
    /// No other thread may have the gradients of the tile's keys.
    unsafe fn run_tile(&mut self, head: usize, chunk: &Chunk, tile: Range<usize>, strip_count: usize) {
        let Operands { job, instructions, key, value, .. } = self.pass.operands;
        let of_tile = |matrices: &Matrices| matrices.matrix(head / job.heads_in_a_group()).with_rows(tile.clone());
        // SAFETY: they are parts of the operands' matrices.
        unsafe {
            self.key.load(of_tile(key), *instructions);
            self.value.load(of_tile(value), *instructions);
        }
        self.by_key.resize(tile.len(), job.size()).fill(0.0);
        self.by_value.resize(tile.len(), job.value_size()).fill(0.0);
        for index in 0..strip_count {
            let place = Place { head, chunk, queries: self.strips[index].queries.clone(), keys: tile.clone() };
            if let Some(place) = self.masking.enter(place) {
                self.run_strip(index, &place, within(&tile, &place.keys));
            }
        }
        for (sum, term) in [(&self.pass.by_key, &self.by_key), (&self.pass.by_value, &self.by_value)] {
            if let Some(sum) = sum {
                // SAFETY: passed on to the caller.
                unsafe { term.add_to(of_tile(sum)) };
            }
        }
    }

    /// `keys` are those of `place`, counted within the tile.
    fn run_strip(&mut self, index: usize, place: &Place, keys: Range<usize>) {
        let Self { pass, masking, weights, by_scores, .. } = self;
        let Strip { queries, scaled_query, grad, whole_rows, by_query } = &mut self.strips[index];
        let instructions = pass.operands.instructions;
        let key = self.key.with_rows(keys.clone());
        let value = self.value.with_rows(keys.clone());

        key.multiply(&scaled_query.columns, Start::Zero, weights.resize(keys.len(), queries.len()), instructions);
        masking.mask(place, weights);
        value.multiply(&grad.columns, Start::Zero, by_scores.resize(keys.len(), queries.len()), instructions);
        masking.drop_some(by_scores);
        instructions.run(Differentiate { scores: weights, gradient: by_scores, rows: whole_rows });

        if pass.by_query.is_some() {
            key.transposed().multiply(by_scores, Start::Output, by_query.values_mut(), instructions);
        }
        if pass.by_key.is_some() {
            let by_key = self.by_key.rows_mut(keys.clone());
            by_scores.whole().multiply(&scaled_query.rows, Start::Output, by_key, instructions);
        }
        if pass.by_value.is_some() {
            masking.drop_some(weights);
            weights.whole().multiply(&grad.rows, Start::Output, self.by_value.rows_mut(keys), instructions);
        }
    }
}
