//! Caches that make a new tensor at each append.

use candle_core::{Result, Tensor};

use super::sequence::joined;
use crate::ops::{cat, squeeze, transpose};

/// Keys and values, with no spare room.
#[derive(Clone, Debug)]
pub struct ConcatKvCache {
    keys_and_values: Option<(Tensor, Tensor)>,
    dim: usize,
}

impl ConcatKvCache {
    /// An empty cache, whose positions lie along `dim`.
    pub fn new(dim: usize) -> Self {
        Self { keys_and_values: None, dim }
    }

    /// The number of positions.
    pub fn current_seq_len(&self) -> usize {
        self.k().and_then(|keys| keys.dim(self.dim).ok()).unwrap_or(0)
    }

    /// Whether nothing has been appended.
    pub fn is_empty(&self) -> bool {
        self.keys_and_values.is_none()
    }

    /// The dimension of the positions.
    pub fn dim(&self) -> usize {
        self.dim
    }

    /// Adds positions, and gives all keys and values so far.
    pub fn append(&mut self, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)> {
        let all = (joined(self.k(), k, self.dim)?, joined(self.v(), v, self.dim)?);
        Ok(self.keys_and_values.insert(all).clone())
    }

    /// Empties the cache.
    pub fn reset(&mut self) {
        self.keys_and_values = None;
    }

    /// The keys.
    pub fn k(&self) -> Option<&Tensor> {
        self.keys_and_values.as_ref().map(|(keys, _)| keys)
    }

    /// The values.
    pub fn v(&self) -> Option<&Tensor> {
        self.keys_and_values.as_ref().map(|(_, values)| values)
    }

    /// The keys, mutably.
    pub fn k_mut(&mut self) -> Option<&mut Tensor> {
        self.keys_and_values.as_mut().map(|(keys, _)| keys)
    }

    /// The values, mutably.
    pub fn v_mut(&mut self) -> Option<&mut Tensor> {
        self.keys_and_values.as_mut().map(|(_, values)| values)
    }

    /// The keys and the values.
    pub fn into_inner(self) -> Option<(Tensor, Tensor)> {
        self.keys_and_values
    }
}

/// One sequence's keys and values side by side, as `(length, heads, 2 · head_dim)`.
#[derive(Clone, Debug)]
pub struct InterleavedKvCache {
    kv: Option<Tensor>,
    head_dim: usize,
}

impl InterleavedKvCache {
    /// An empty cache.
    pub fn new(head_dim: usize) -> Self {
        Self { kv: None, head_dim }
    }

    /// The number of positions.
    pub fn current_seq_len(&self) -> usize {
        self.kv().and_then(|kv| kv.dim(0).ok()).unwrap_or(0)
    }

    /// Whether nothing has been appended.
    pub fn is_empty(&self) -> bool {
        self.kv.is_none()
    }

    /// Adds keys and values of shape `(1, heads, length, head_dim)`, and gives all so far.
    pub fn append(&mut self, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let side_by_side = transpose(&squeeze(&cat(&[k, v], candle_core::D::Minus1)?, 0)?, 0, 1)?;
        let all = joined(self.kv(), &side_by_side, 0)?;
        Ok(self.kv.insert(all).clone())
    }

    /// All keys and values so far.
    pub fn kv(&self) -> Option<&Tensor> {
        self.kv.as_ref()
    }

    /// The size of one key.
    pub fn head_dim(&self) -> usize {
        self.head_dim
    }

    /// Empties the cache.
    pub fn reset(&mut self) {
        self.kv = None;
    }
}
