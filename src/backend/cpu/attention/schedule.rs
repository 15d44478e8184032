//! Shares out the backward pass, so that no two threads add to one gradient and no sum's order depends on their number.
//!
//! A key head's chunks of queries are split into partitions, and so are its tiles of keys. In each round, every
//! partition of chunks is paired with another partition of tiles.

use std::ops::Range;

use super::tiling::KEYS_IN_A_TILE;
use crate::backend::attention::job::Attention;

/// Up to this many tasks are made in any case.
const FEWEST_TASKS: usize = 4;
/// Up to this many are made where a partition still has enough keys to repay the loading of a chunk.
const MOST_TASKS: usize = 32;
const KEYS_THAT_REPAY: usize = 512;

#[derive(Clone, Copy)]
pub struct Schedule {
    key_heads: usize,
    heads_in_a_group: usize,
    chunks_in_a_head: usize,
    partitions: usize,
}

#[derive(Clone, Copy)]
pub struct Task {
    schedule: Schedule,
    key_head: usize,
    partition_of_chunks: usize,
    partition_of_tiles: usize,
}

impl Schedule {
    pub fn new(job: &Attention) -> Self {
        let key_heads = job.key_heads();
        let needed = FEWEST_TASKS.div_ceil(key_heads).min(job.keys().div_ceil(KEYS_IN_A_TILE));
        let cheap = MOST_TASKS.div_ceil(key_heads).min(job.keys() / KEYS_THAT_REPAY);
        let partitions = needed.max(cheap).min(job.heads_in_a_group() * job.chunk_count());
        Self { key_heads, heads_in_a_group: job.heads_in_a_group(), chunks_in_a_head: job.chunk_count(), partitions }
    }

    pub fn rounds(self) -> usize {
        self.partitions
    }

    pub fn tasks_in_a_round(self) -> usize {
        self.key_heads * self.partitions
    }

    pub fn task(self, round: usize, index: usize) -> Task {
        let partition = index % self.partitions;
        Task {
            schedule: self,
            key_head: index / self.partitions,
            partition_of_chunks: partition,
            partition_of_tiles: (partition + round) % self.partitions,
        }
    }

    /// Assigned back and forth, which keeps the partitions even under a causal mask.
    fn partition_of(self, index: usize) -> usize {
        let turn = index % (2 * self.partitions);
        turn.min(2 * self.partitions - 1 - turn)
    }
}

impl Task {
    /// Each one's head, and its index there.
    pub fn chunks(self) -> impl Iterator<Item = (usize, usize)> {
        let Schedule { heads_in_a_group, chunks_in_a_head, .. } = self.schedule;
        let all = 0..heads_in_a_group * chunks_in_a_head;
        all.filter(move |&index| self.schedule.partition_of(index) == self.partition_of_chunks)
            .map(move |index| (self.key_head * heads_in_a_group + index / chunks_in_a_head, index % chunks_in_a_head))
    }

    pub fn has_tile(self, keys: &Range<usize>) -> bool {
        self.schedule.partition_of(keys.start / KEYS_IN_A_TILE) == self.partition_of_tiles
    }
}
