//! Caches of a sliding window, in which a new position takes the slot of the oldest.

use std::sync::OnceLock;

use candle_core::{DType, Device, Result, Tensor, bail};

use super::sequence::{joined, padded};
use crate::ops::{cat, contiguous, narrow};

/// The latest keys, or values.
///
/// An append makes a new tensor. Writing in place would change what a graph has saved of the old one.
#[derive(Clone, Debug)]
pub struct RotatingCache {
    /// The slots that are in use.
    data: Option<Tensor>,
    /// All slots, once they have been asked for.
    all_data: OnceLock<Option<Tensor>>,
    dim: usize,
    /// It holds a byte for each position, and so knows the slots and the masks.
    slots: candle_nn::kv_cache::RotatingCache,
}

impl RotatingCache {
    /// An empty cache with `max_seq_len` slots along `dim`.
    pub fn new(dim: usize, max_seq_len: usize) -> Self {
        Self {
            data: None,
            all_data: OnceLock::new(),
            dim,
            slots: candle_nn::kv_cache::RotatingCache::new(0, max_seq_len),
        }
    }

    /// The slot of the next position.
    pub fn offset(&self) -> usize {
        self.slots.offset()
    }

    /// The dimension of the slots.
    pub fn dim(&self) -> usize {
        self.dim
    }

    /// The number of positions so far, with those that have been overwritten.
    pub fn current_seq_len(&self) -> usize {
        self.slots.current_seq_len()
    }

    /// The number of slots.
    pub fn max_seq_len(&self) -> usize {
        self.slots.max_seq_len()
    }

    /// All slots, with zeros in those that aren't in use.
    pub fn all_data(&self) -> &Option<Tensor> {
        self.all_data.get_or_init(|| padded(self.data.as_ref()?, self.dim, self.max_seq_len()).ok())
    }

    /// The slots that are in use.
    pub fn current_data(&self) -> Result<Option<Tensor>> {
        Ok(self.data.clone())
    }

    /// Empties the cache.
    pub fn reset(&mut self) {
        *self = Self::new(self.dim, self.max_seq_len());
    }

    /// Adds positions, and gives the slots in use. If `src` alone fills them all, it gives the whole of `src`.
    pub fn append(&mut self, src: &Tensor) -> Result<Tensor> {
        let count = src.dim(self.dim)?;
        let slots = self.max_seq_len();
        if slots == 0 {
            bail!("a cache's max_seq_len must be at least 1")
        }
        let data = match &self.data {
            Some(data) if count < slots => self.overwritten(data, src)?,
            _ => joined(None, &narrow(src, self.dim, count.saturating_sub(slots), count.min(slots))?, self.dim)?,
        };
        self.slots.append(&Tensor::zeros(count, DType::U8, &Device::Cpu)?)?;
        self.all_data = OnceLock::new();
        self.data = Some(data.clone());
        Ok(if count < slots { data } else { src.clone() })
    }

    /// `data` with `new` from the next slot on, and then from the first.
    fn overwritten(&self, data: &Tensor, new: &Tensor) -> Result<Tensor> {
        let part = |x: &Tensor, start: usize, end: usize| narrow(x, self.dim, start, end - start);
        let offset = self.offset();
        let used = data.dim(self.dim)?;
        let count = new.dim(self.dim)?;
        let fitting = count.min(self.max_seq_len() - offset);

        let wrapped = part(new, fitting, count)?;
        let kept_before = part(data, count - fitting, offset)?;
        let kept_after = part(data, used.min(offset + fitting), used)?;
        contiguous(&cat(&[wrapped, kept_before, part(new, 0, fitting)?, kept_after], self.dim)?)
    }

    /// The position that each slot will hold after an append of `seq_len` more.
    pub fn positions(&self, seq_len: usize) -> Vec<usize> {
        self.slots.positions(seq_len)
    }

    /// The u8 mask for an append of `seq_len` more, where 1 hides a key. A single query needs none.
    pub fn attn_mask(&self, seq_len: usize, device: &Device) -> Result<Option<Tensor>> {
        self.slots.attn_mask(seq_len, device)
    }
}

/// A [`RotatingCache`] of keys, and one of values.
#[derive(Clone, Debug)]
pub struct RotatingKvCache {
    k: RotatingCache,
    v: RotatingCache,
}

impl RotatingKvCache {
    /// See [`RotatingCache::new`].
    pub fn new(dim: usize, max_seq_len: usize) -> Self {
        Self { k: RotatingCache::new(dim, max_seq_len), v: RotatingCache::new(dim, max_seq_len) }
    }

    /// The cache of keys.
    pub fn k_cache(&self) -> &RotatingCache {
        &self.k
    }

    /// The cache of values.
    pub fn v_cache(&self) -> &RotatingCache {
        &self.v
    }

    /// The cache of keys, mutably.
    pub fn k_cache_mut(&mut self) -> &mut RotatingCache {
        &mut self.k
    }

    /// The cache of values, mutably.
    pub fn v_cache_mut(&mut self) -> &mut RotatingCache {
        &mut self.v
    }

    /// The keys.
    pub fn k(&self) -> Result<Option<Tensor>> {
        self.k.current_data()
    }

    /// The values.
    pub fn v(&self) -> Result<Option<Tensor>> {
        self.v.current_data()
    }

    /// [`RotatingCache::append`], to both.
    pub fn append(&mut self, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)> {
        Ok((self.k.append(k)?, self.v.append(v)?))
    }

    /// The slot of the next position.
    pub fn offset(&self) -> usize {
        self.k.offset()
    }

    /// The number of positions so far, with those that have been overwritten.
    pub fn current_seq_len(&self) -> usize {
        self.k.current_seq_len()
    }

    /// See [`RotatingCache::attn_mask`].
    pub fn attn_mask(&self, seq_len: usize, device: &Device) -> Result<Option<Tensor>> {
        self.k.attn_mask(seq_len, device)
    }

    /// See [`RotatingCache::positions`].
    pub fn positions(&self, seq_len: usize) -> Vec<usize> {
        self.k.positions(seq_len)
    }

    /// Empties the cache.
    pub fn reset(&mut self) {
        self.k.reset();
        self.v.reset();
    }
}
