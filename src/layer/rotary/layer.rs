//! The layer, and the function that takes tables of its caller's.

use std::ops::RangeInclusive;

use candle_core::{Result, Tensor, bail};

use super::tables::{Frequencies, Tables};
use crate::backend::filled;
use crate::config::{Options, options, require};
use crate::layer::declare::stateless;
use crate::layer::outline::{Dims, Fitted, Outline};
use crate::ops::{MAX_ROTARY_SIZE, Rotation};
use crate::tensor::check_float;

const NAME: &str = "rotary_embedding";
/// Up to here, an angle in f64 is as good as its sine in f32.
const MAX_POSITIONS: usize = 1 << 30;

options! {
    /// The options of [`rotary_embedding`].
    #[derive(Copy)]
    RotaryEmbeddingFuncOptions {
        /// Whether a pair is two neighbours, as in GPT-J, and not one element of each half, as in Llama.
        interleaved: bool = false,
        /// The tables' row for the input's first position.
        offset: usize = 0,
    }
}

/// Turns pairs of elements of `x`, whose shape is `(..., length, size)`, by the angles of their positions.
///
/// `cos` and `sin` have the shape `(..., positions, pairs)`, broadcast, and may be in any float dtype. Elements past
/// the first `2 · pairs` stay as they are. The tables get no gradient, so a tracked one is an error. The result lies in
/// memory as `x` does.
pub fn rotary_embedding(x: &Tensor, cos: &Tensor, sin: &Tensor, options: RotaryEmbeddingFuncOptions) -> Result<Tensor> {
    Rotation::new(x, cos, sin, options.offset, options.interleaved)?.apply(x)
}

options! {
    /// The options of a [`RotaryEmbedding`].
    #[derive(Copy)]
    RotaryEmbeddingOptions(
        /// How many of a head's first elements are turned. Any others stay as they are.
        dim: usize,
    ) {
        /// Pair `i` turns by `base^(−2i / dim)` for each position. It is `rope_theta` in a Hugging Face config.
        base: f64 = 10_000.0,
        /// Whether a pair is two neighbours, as in GPT-J, and not one element of each half, as in Llama.
        interleaved: bool = false,
    }
    check {
        require!(dim.is_multiple_of(2) && dim <= MAX_ROTARY_SIZE, dim, "even, and at most {MAX_ROTARY_SIZE}");
        require!(base > 0.0 && base.is_finite(), base, "finite and more than 0");
    }
}

stateless! {
    /// [`rotary_embedding`] of an input of shape `(..., length, size)`, whose positions count from 0.
    ///
    /// Its angles are computed in f64, and their tables are shared by all layers with the same options.
    RotaryEmbedding(RotaryEmbeddingOptions)
}

impl RotaryEmbedding {
    /// The forward pass with positions that count from `offset`, as when that many tokens are in a cache.
    pub fn forward_at(&self, x: &Tensor, offset: usize) -> Result<Tensor> {
        self.options().apply_at(x, offset)
    }
}

impl RotaryEmbeddingOptions {
    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        self.apply_at(x, 0)
    }

    fn apply_at(&self, x: &Tensor, offset: usize) -> Result<Tensor> {
        let Self { dim, base, interleaved } = self.checked("RotaryEmbedding")?;
        check_float(NAME, x.dtype())?;
        let length = match *x.dims() {
            [.., length, size] if size >= dim => length,
            _ => bail!(
                "{NAME}: the input must have a length and a size of at least dim ({dim}), but has shape {:?}",
                x.dims()
            ),
        };
        if offset.saturating_add(length) > MAX_POSITIONS {
            bail!("{NAME}: {length} positions from {offset} on are past the limit of {MAX_POSITIONS}")
        }
        if x.dims().contains(&0) {
            let no_pairs = filled(0.0, (length, 0), x.dtype(), x.device())?;
            return Rotation::new(x, &no_pairs, &no_pairs, 0, interleaved)?.apply(x);
        }
        let tables = Tables::covering(offset..offset + length, Frequencies { dim, base }, x)?;
        Rotation::new(x, &tables.cos, &tables.sin, offset - tables.positions.start, interleaved)?.apply(x)
    }
}

impl Outline for RotaryEmbeddingOptions {
    fn ranks(&self) -> RangeInclusive<usize> {
        2..=usize::MAX
    }

    fn output_dims(&self, dims: Dims) -> Fitted<Dims> {
        match dims[dims.len() - 1].filter(|&size| size < self.dim) {
            Some(size) => Err(format!("dim is {}, which is more than {size}", self.dim)),
            None => Ok(dims),
        }
    }
}
