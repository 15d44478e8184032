//! Which scores of a tile count: the band, the mask and dropout. Every block here has a row for each key.

use std::ops::Range;

use super::block::Block;
use super::passes::{AddBias, DropSome};
use super::tiling::Operands;
use crate::backend::attention::job::Chunk;
use crate::backend::cpu::draws::Draws;
use crate::backend::cpu::stage::Tile;

const HIDDEN: f32 = f32::NEG_INFINITY;

/// A strip of one head's queries, against some keys.
pub struct Place<'a> {
    pub head: usize,
    pub chunk: &'a Chunk,
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

pub struct Masking<'a> {
    operands: &'a Operands<'a>,
    /// Values on their way to being transposed.
    by_query: Block,
    bias: Block,
    has_bias: bool,
    draws: Block,
}

impl<'a> Masking<'a> {
    pub fn new(operands: &'a Operands<'a>) -> Self {
        Self { operands, by_query: Block::default(), bias: Block::default(), has_bias: false, draws: Block::default() }
    }

    /// Gets ready for those keys of `place` that the band leaves, and gives them. `None` if all are hidden.
    pub fn enter<'b>(&mut self, mut place: Place<'b>) -> Option<Place<'b>> {
        let seen = self.operands.job.band.keys_seen_by(&place.queries, place.keys.end);
        place.keys = seen.start.max(place.keys.start)..seen.end;
        if place.keys.is_empty() {
            return None;
        }
        if let Some(mask) = &self.operands.mask {
            let tile = mask.matrix(place.head).with_rows(place.queries.clone()).with_columns(place.keys.clone());
            if !self.read_mask(tile) {
                return None;
            }
        }
        self.draw(&place);
        Some(place)
    }

    /// Says whether it leaves any key.
    fn read_mask(&mut self, tile: Tile) -> bool {
        // A padding mask has one row for all queries.
        let distinct = if tile.row_stride == 0 { tile.with_rows(0..1) } else { tile };
        // SAFETY: it is a part of one of the mask's matrices.
        unsafe { self.by_query.load(distinct, self.operands.instructions) };
        if tile.dtype.is_int() {
            let zeros_hide = self.operands.job.zeros_hide;
            for value in self.by_query.values_mut() {
                *value = if (*value == 0.0) == zeros_hide { HIDDEN } else { 0.0 };
            }
        }
        // With no early exit, these are vectorised.
        let is_all = |wanted: f32| self.by_query.values().iter().fold(true, |all, &value| all & (value == wanted));
        if is_all(HIDDEN) {
            return false;
        }
        self.has_bias = !is_all(0.0);
        if self.has_bias && distinct.rows < tile.rows {
            let rows = self.bias.resize(tile.columns, tile.rows).chunks_mut(tile.rows);
            rows.zip(self.by_query.values()).for_each(|(row, &bias)| row.fill(bias));
        } else if self.has_bias {
            self.bias.transpose(&self.by_query, self.operands.instructions);
        }
        true
    }

    fn draw(&mut self, Place { head, chunk, queries, keys }: &Place) {
        let Some(drops) = self.operands.job.dropout else { return };
        let key = drops.noise_key_of(chunk);
        self.by_query.resize(queries.len(), keys.len());
        // In order, because a row's draws may overrun into the next row.
        for (index, query) in queries.clone().enumerate() {
            let row = head * chunk.queries.len() + query - chunk.queries.start;
            let first = row as u64 * chunk.keys.len() as u64 + (keys.start - chunk.keys.start) as u64;
            let to = self.by_query.as_mut_ptr().wrapping_add(index * keys.len());
            self.operands.instructions.run(Draws { key, first, length: keys.len(), to });
        }
        self.draws.transpose(&self.by_query, self.operands.instructions);
    }

    /// Adds the mask to the scores of the place last entered, and hides those outside the band.
    pub fn mask(&self, Place { queries, keys, .. }: &Place, scores: &mut Block) {
        if self.has_bias {
            self.operands.instructions.run(AddBias { scores: scores.values_mut(), bias: self.bias.values() });
        }
        let band = self.operands.job.band.mirrored();
        let seeing = |key: usize| band.keys_seen_by(&(key..key + 1), queries.end);
        if seeing(keys.start).end == queries.end && seeing(keys.end - 1).start <= queries.start {
            return;
        }
        for (key, row) in keys.clone().zip(scores.values_mut().chunks_mut(queries.len())) {
            let seeing = seeing(key);
            row[..seeing.start.saturating_sub(queries.start)].fill(HIDDEN);
            row[seeing.end.saturating_sub(queries.start)..].fill(HIDDEN);
        }
    }

    /// Applies the dropout of the place last entered, if there is one, to its weights or their gradient.
    pub fn drop_some(&self, values: &mut Block) {
        if let Some(drops) = self.operands.job.dropout {
            self.operands.instructions.run(DropSome { values: values.values_mut(), draws: self.draws.values(), drops });
        }
    }
}
