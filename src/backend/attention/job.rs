//! One call of attention, as both of its methods see it.

use std::ops::Range;

use candle_core::{DType, Tensor};

use crate::random::derive;
use crate::tensor::{Nesting, compute_dtype};

pub const NAME: &str = "scaled_dot_product_attention";
/// Kernels number the positions in f32, which is exact up to this.
pub const MAX_LENGTH: usize = 1 << 24;
/// Dropout's draws are numbered within a chunk, so this is the same on every device and must never change.
pub const QUERIES_IN_A_CHUNK: usize = 256;

/// The tensors are untracked, and have one rank. All but the mask agree in every dimension before the heads.
#[derive(Clone)]
pub struct Attention {
    /// `(..., heads, queries, size)`
    pub query: Tensor,
    /// `(..., key_heads, keys, size)`. Each head serves an equal run of the query's.
    pub key: Tensor,
    /// `(..., key_heads, keys, value_size)`
    pub value: Tensor,
    /// It broadcasts to `(..., heads, queries, keys)`. Floats are added to the scores.
    pub mask: Option<Tensor>,
    /// Whether a u8 mask hides the keys where it is 0, and not the others.
    pub zeros_hide: bool,
    pub scale: f64,
    pub band: Band,
    pub dropout: Option<Dropout>,
}

/// The query at `i` sees the keys from `i + first` to `i + last`.
#[derive(Clone, Copy)]
pub struct Band {
    pub first: isize,
    pub last: isize,
}

impl Band {
    /// Those of `count` keys that any of `queries` sees.
    pub fn keys_seen_by(self, queries: &Range<usize>, count: usize) -> Range<usize> {
        let start = queries.start.saturating_add_signed(self.first);
        let end = queries.end.saturating_add_signed(self.last);
        start.min(count)..end.min(count)
    }

    /// The band in which keys are seen by queries.
    pub fn mirrored(self) -> Self {
        Self { first: -self.last, last: -self.first }
    }
}

/// Dropout of the weights.
#[derive(Clone, Copy)]
pub struct Dropout {
    pub p: f64,
    pub rng_key: u64,
}

impl Dropout {
    /// A weight draws from this key, and from its index in the chunk's `(..., heads, queries, keys)`.
    pub fn noise_key_of(self, chunk: &Chunk) -> u64 {
        derive(self.rng_key, chunk.queries.start as u64)
    }

    /// What the weights that stay are multiplied by.
    pub fn scale(self) -> f64 {
        1.0 / (1.0 - self.p)
    }
}

/// Some queries, and the keys that they see. If they see none, it has one hidden key.
pub struct Chunk {
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

/// Something for each input.
#[derive(Clone, Copy, Default)]
pub struct Inputs<T> {
    pub query: T,
    pub key: T,
    pub value: T,
    pub mask: T,
}

/// Those that were wanted, in the shapes that [`Attention`] has, and in the dtype that it computes in.
pub type Gradients = Inputs<Option<Tensor>>;

/// The number of matrices in `tensor`, and their rows and columns.
fn stack_of(tensor: &Tensor) -> [usize; 3] {
    let (leading, matrix) = tensor.dims().split_at(tensor.rank() - 2);
    [leading.iter().product(), matrix[0], matrix[1]]
}

impl Attention {
    /// Those of all samples.
    pub fn heads(&self) -> usize {
        stack_of(&self.query)[0]
    }

    /// Those of all samples.
    pub fn key_heads(&self) -> usize {
        stack_of(&self.key)[0]
    }

    pub fn heads_in_a_group(&self) -> usize {
        self.heads() / self.key_heads()
    }

    pub fn queries(&self) -> usize {
        stack_of(&self.query)[1]
    }

    pub fn keys(&self) -> usize {
        stack_of(&self.key)[1]
    }

    pub fn size(&self) -> usize {
        stack_of(&self.query)[2]
    }

    pub fn value_size(&self) -> usize {
        stack_of(&self.value)[2]
    }

    pub fn compute_dtype(&self) -> DType {
        compute_dtype(self.query.dtype())
    }

    /// `(..., heads, rows, columns)`
    pub fn dims_with(&self, rows: usize, columns: usize) -> Vec<usize> {
        [&self.query.dims()[..self.query.rank() - 2], &[rows, columns]].concat()
    }

    pub fn output_dims(&self) -> Vec<usize> {
        self.dims_with(self.queries(), self.value_size())
    }

    /// The output lies as the query does, so heads that were split off by a view can be joined by one.
    pub fn output_nesting(&self) -> Nesting {
        Nesting::of_result(&self.query)
    }

    pub fn has_no_scores(&self) -> bool {
        [self.heads(), self.queries(), self.keys()].contains(&0)
    }

    pub fn chunk_count(&self) -> usize {
        self.queries().div_ceil(QUERIES_IN_A_CHUNK)
    }

    /// There must be scores.
    pub fn chunk(&self, index: usize) -> Chunk {
        let queries = index * QUERIES_IN_A_CHUNK..self.queries().min((index + 1) * QUERIES_IN_A_CHUNK);
        let keys = self.band.keys_seen_by(&queries, self.keys());
        Chunk { queries, keys: if keys.is_empty() { 0..1 } else { keys } }
    }

    pub fn chunks(&self) -> impl Iterator<Item = Chunk> {
        let count = if self.has_no_scores() { 0 } else { self.chunk_count() };
        (0..count).map(|index| self.chunk(index))
    }
}
