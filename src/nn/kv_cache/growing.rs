//! Caches that append in place, into room that they keep spare.

use std::sync::OnceLock;

use candle_core::{Result, Tensor, bail};

use super::sequence::{joined, padded, zeros_like};
use crate::autograd::requires_grad;
use crate::ops::contiguous;

/// Keys, or values.
#[derive(Debug)]
pub struct Cache {
    data: Option<Tensor>,
    /// `data` with its spare room. A tracked append needs none, so then it is made only on request.
    all_data: OnceLock<Option<Tensor>>,
    /// Whether `data` is the start of `all_data`, and no other cache writes there.
    appends_in_place: bool,
    dim: usize,
    grow_by: usize,
    max_seq_len: usize,
}

/// The two go on apart.
impl Clone for Cache {
    fn clone(&self) -> Self {
        Self { data: self.data.clone(), all_data: OnceLock::new(), appends_in_place: false, ..*self }
    }
}

impl Cache {
    /// An empty cache, whose positions lie along `dim`. It makes room for `max_seq_len` of them at a time.
    pub fn new(dim: usize, max_seq_len: usize) -> Self {
        Self { data: None, all_data: OnceLock::new(), appends_in_place: false, dim, grow_by: max_seq_len, max_seq_len }
    }

    /// The dimension of the positions.
    pub fn dim(&self) -> usize {
        self.dim
    }

    /// The number of positions.
    pub fn current_seq_len(&self) -> usize {
        self.data.as_ref().map_or(0, |data| data.dims()[self.dim])
    }

    /// The number of positions that there is room for.
    pub fn max_seq_len(&self) -> usize {
        self.max_seq_len
    }

    /// The positions, and then zeros up to [`max_seq_len`](Self::max_seq_len).
    pub fn all_data(&self) -> &Option<Tensor> {
        self.all_data.get_or_init(|| padded(self.data.as_ref()?, self.dim, self.max_seq_len).ok())
    }

    /// The positions.
    pub fn current_data(&self) -> Result<Option<Tensor>> {
        Ok(self.data.clone())
    }

    /// Empties the cache.
    pub fn reset(&mut self) {
        *self = Self { max_seq_len: self.max_seq_len, ..Self::new(self.dim, self.grow_by) };
    }

    /// Adds positions.
    pub fn append(&mut self, src: &Tensor) -> Result<()> {
        self.appended(src).map(drop)
    }

    /// All positions, with those of `new`.
    fn appended(&mut self, new: &Tensor) -> Result<Tensor> {
        let length = self.current_seq_len() + new.dim(self.dim)?;
        let Some(needed) = length.checked_next_multiple_of(self.grow_by) else {
            bail!("a cache's max_seq_len must be at least 1")
        };
        let max_seq_len = needed.max(self.max_seq_len);

        let is_tracked = requires_grad(new) || self.data.as_ref().is_some_and(requires_grad);
        let data = if is_tracked {
            let data = joined(self.data.as_ref(), new, self.dim)?;
            self.all_data = OnceLock::new();
            data
        } else {
            let all_data = self.with_room(new, max_seq_len)?;
            all_data.slice_set(&contiguous(&new.detach())?, self.dim, self.current_seq_len())?;
            self.all_data = Some(all_data.clone()).into();
            all_data.narrow(self.dim, 0, length)?
        };
        self.appends_in_place = !is_tracked;
        self.max_seq_len = max_seq_len;
        Ok(self.data.insert(data).clone())
    }

    /// A tensor of this cache's own that starts with its data.
    fn with_room(&self, new: &Tensor, max_seq_len: usize) -> Result<Tensor> {
        if let Some(Some(all_data)) = self.all_data.get()
            && self.appends_in_place
            && max_seq_len == self.max_seq_len
        {
            return Ok(all_data.clone());
        }
        let all_data = zeros_like(self.data.as_ref().unwrap_or(new), self.dim, max_seq_len)?;
        if let Some(data) = &self.data {
            all_data.slice_set(&contiguous(&data.detach())?, self.dim, 0)?;
        }
        Ok(all_data)
    }
}

/// A [`Cache`] of keys, and one of values.
#[derive(Clone, Debug)]
pub struct KvCache {
    k: Cache,
    v: Cache,
}

impl KvCache {
    /// See [`Cache::new`].
    pub fn new(dim: usize, max_seq_len: usize) -> Self {
        Self { k: Cache::new(dim, max_seq_len), v: Cache::new(dim, max_seq_len) }
    }

    /// The cache of keys.
    pub fn k_cache(&self) -> &Cache {
        &self.k
    }

    /// The cache of values.
    pub fn v_cache(&self) -> &Cache {
        &self.v
    }

    /// The cache of keys, mutably.
    pub fn k_cache_mut(&mut self) -> &mut Cache {
        &mut self.k
    }

    /// The cache of values, mutably.
    pub fn v_cache_mut(&mut self) -> &mut Cache {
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

    /// Adds positions, and gives all keys and values so far.
    pub fn append(&mut self, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)> {
        Ok((self.k.appended(k)?, self.v.appended(v)?))
    }

    /// The number of positions.
    pub fn current_seq_len(&self) -> usize {
        self.k.current_seq_len()
    }

    /// Empties the cache.
    pub fn reset(&mut self) {
        self.k.reset();
        self.v.reset();
    }
}
