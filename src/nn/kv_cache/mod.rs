//! Caches of keys and values. A gradient goes through each, to all that was appended since its last `reset`, or
//! its last append under `no_grad`.
//!
//! So a cache keeps the graph of what it holds. Reset it before each training step, and generate under
//! [`no_grad`](crate::autograd::no_grad) or with frozen weights.

mod concat;
mod growing;
mod rotating;
mod scattered;
mod sequence;

// These take slices, through which no gradient can go.
pub use candle_nn::kv_cache::{RawInterleavedKvCache, rope_i_inplace};
pub use concat::{ConcatKvCache, InterleavedKvCache};
pub use growing::{Cache, KvCache};
pub use rotating::{RotatingCache, RotatingKvCache};
pub use scattered::{IndicesAndMask, ScatteredCacheBuilder, ScatteredKvCache};
