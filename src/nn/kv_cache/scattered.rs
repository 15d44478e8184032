//! A sliding window for a batch whose sequences each stand at a position of their own.

use candle_core::{DType, Device, Result, Tensor, bail};

use crate::ops::scatter;
use crate::tensor::upload;

/// Where the next positions go, and what they attend to.
#[derive(Clone, Debug)]
pub struct IndicesAndMask {
    /// `(batch, 1, length, 1)`
    slots: Tensor,
    mask: Tensor,
}

impl IndicesAndMask {
    /// What to add to the scores.
    pub fn mask(&self) -> &Tensor {
        &self.mask
    }
}

/// Keys and values of shape `(batch, heads, context, head_dim)`.
///
/// An append makes new tensors. Writing in place would change what a graph has saved of the old ones.
#[derive(Clone, Debug)]
pub struct ScatteredKvCache {
    k: Tensor,
    v: Tensor,
}

impl ScatteredKvCache {
    /// Adds positions, and gives all slots. As many as there are slots, or more, are only handed back.
    pub fn append(&mut self, k: &Tensor, v: &Tensor, iam: &IndicesAndMask) -> Result<(Tensor, Tensor)> {
        if k.dim(2)? >= self.k.dim(2)? {
            return Ok((k.clone(), v.clone()));
        }
        let slots = iam.slots.broadcast_as(k.shape())?;
        (self.k, self.v) = (scatter(&self.k, &slots, k, 2)?, scatter(&self.v, &slots, v, 2)?);
        Ok((self.k.clone(), self.v.clone()))
    }

    /// The keys.
    pub fn k(&self) -> &Tensor {
        &self.k
    }

    /// The values.
    pub fn v(&self) -> &Tensor {
        &self.v
    }
}

/// Makes a [`ScatteredKvCache`] for each layer, and keeps the positions for all of them.
#[derive(Clone, Debug)]
pub struct ScatteredCacheBuilder {
    inner: candle_nn::kv_cache::ScatteredCacheBuilder,
    context: usize,
}

impl ScatteredCacheBuilder {
    /// For caches with `context` slots.
    pub fn new(batch_size: usize, context: usize, dtype: DType, device: &Device) -> Result<Self> {
        if context == 0 {
            bail!("a cache's context must be at least 1")
        }
        Ok(Self {
            inner: candle_nn::kv_cache::ScatteredCacheBuilder::new(batch_size, context, dtype, device)?,
            context,
        })
    }

    /// A cache of zeros.
    pub fn make_cache(&self, num_heads: usize, head_dim: usize) -> Result<ScatteredKvCache> {
        let zeros = self.inner.make_cache(num_heads, head_dim)?;
        Ok(ScatteredKvCache { k: zeros.k().clone(), v: zeros.v().clone() })
    }

    /// Each sequence's next position.
    pub fn positions(&self) -> &[usize] {
        self.inner.positions()
    }

    /// Starts every sequence again.
    pub fn reset(&mut self) {
        self.inner.reset();
    }

    /// The number of sequences.
    pub fn batch_size(&self) -> usize {
        self.inner.batch_size()
    }

    /// Starts one sequence again.
    pub fn reset_batch_index(&mut self, batch_index: usize) {
        self.inner.reset_batch_index(batch_index);
    }

    /// Moves each sequence that `batch_mask` chooses on by `seq_len`.
    pub fn indices_and_mask(&mut self, seq_len: usize, batch_mask: &[bool]) -> Result<IndicesAndMask> {
        if batch_mask.len() != self.batch_size() {
            bail!("batch_mask has {} entries, but the batch has {}", batch_mask.len(), self.batch_size())
        }
        let mut slots = Vec::new();
        for (position, &moves) in self.positions().iter().zip(batch_mask) {
            slots.extend((0..seq_len).map(|step| ((position + if moves { step } else { 0 }) % self.context) as u32));
        }
        let slots = upload(&Tensor::from_vec(slots, (self.batch_size(), 1, seq_len, 1), &Device::Cpu)?, self.device())?;
        Ok(IndicesAndMask { slots, mask: self.inner.indices_and_mask(seq_len, batch_mask)?.mask().clone() })
    }

    /// The device of the caches.
    pub fn device(&self) -> &Device {
        self.inner.device()
    }
}
