//! The masks of the attention layers, and their sum.

use candle_core::{D, DType, Result, Tensor, bail};

use crate::backend::{Kernel, Launch, filled};
use crate::formula::{Map, Real};
use crate::ops::{add, cat, check_mask, reshape, to_dtype};
use crate::tensor::compute_dtype;

pub const NAME: &str = "MultiheadAttention";

/// Which keys the queries of a [`MultiheadAttention`](super::MultiheadAttention) see. By default they see all.
///
/// A float mask is added to the scores. In a u8 mask **1 hides a key**, as in PyTorch's layers. That is the reverse of
/// [`scaled_dot_product_attention`](super::scaled_dot_product_attention).
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct AttentionMasks<'a> {
    /// Of shape `(queries, keys)` or `(batch · heads, queries, keys)`.
    pub attn_mask: Option<&'a Tensor>,
    /// Of shape `(batch, keys)`, or `(keys)` if the input has no batch.
    pub key_padding_mask: Option<&'a Tensor>,
    /// Whether a query sees no key past its own position. It needs no `attn_mask`, and is faster without one.
    pub is_causal: bool,
}

/// The sizes of one call.
#[derive(Clone, Copy)]
pub struct Sizes {
    /// `None` if the input has no batch.
    pub batch: Option<usize>,
    pub heads: usize,
    pub queries: usize,
    pub keys: usize,
}

impl<'a> AttentionMasks<'a> {
    /// Sets the mask of each query's keys.
    #[must_use]
    pub fn attn_mask(self, attn_mask: impl Into<Option<&'a Tensor>>) -> Self {
        Self { attn_mask: attn_mask.into(), ..self }
    }

    /// Sets the mask of each sample's keys.
    #[must_use]
    pub fn key_padding_mask(self, key_padding_mask: impl Into<Option<&'a Tensor>>) -> Self {
        Self { key_padding_mask: key_padding_mask.into(), ..self }
    }

    /// Sets whether a query sees no key past its own position.
    #[must_use]
    pub fn is_causal(self, is_causal: bool) -> Self {
        Self { is_causal, ..self }
    }

    pub(super) fn check(&self, query: &Tensor, Sizes { batch, heads, queries, keys }: Sizes) -> Result<()> {
        if let Some(mask) = self.attn_mask {
            check_mask(NAME, "attn_mask", mask, query)?;
            let of_heads = [batch.unwrap_or(1).saturating_mul(heads), queries, keys];
            let shared = &of_heads[1..];
            if mask.dims() != of_heads && mask.dims() != shared {
                bail!("{NAME}: attn_mask must have shape {shared:?} or {of_heads:?}, but has {:?}", mask.dims())
            }
        }
        if let Some(mask) = self.key_padding_mask {
            check_mask(NAME, "key_padding_mask", mask, query)?;
            let wanted = Vec::from_iter(batch.into_iter().chain([keys]));
            if mask.dims() != wanted {
                bail!("{NAME}: key_padding_mask must have shape {wanted:?}, but has {:?}", mask.dims())
            }
        }
        Ok(())
    }

    /// One mask for scores of shape `(batch, heads, queries, extra_keys + keys)`, in which every query sees the extra
    /// keys. A lone mask is not copied, so it may still be u8.
    pub(super) fn merged(&self, query: &Tensor, sizes: Sizes, extra_keys: usize) -> Result<Option<Tensor>> {
        let Sizes { heads, queries, keys, .. } = sizes;
        let batch = sizes.batch.unwrap_or(1);
        let mut masks = Vec::new();
        if let Some(mask) = self.attn_mask {
            masks.push(if mask.rank() == 3 { reshape(mask, (batch, heads, queries, keys))? } else { mask.clone() });
        }
        if let Some(mask) = self.key_padding_mask {
            let of_samples = if mask.rank() == 1 { mask.unsqueeze(0)? } else { mask.clone() };
            masks.push(of_samples.unsqueeze(1)?.unsqueeze(1)?);
        }
        if masks.is_empty() || (masks.len() == 1 && extra_keys == 0) {
            return Ok(masks.pop());
        }

        let dtype = compute_dtype(query.dtype());
        let mut sum = additive(&masks[0], dtype)?;
        if let Some(second) = masks.get(1) {
            sum = add(&sum, &additive(second, dtype)?)?;
        }
        if extra_keys > 0 {
            let zeros = filled(0.0, [&sum.dims()[..sum.rank() - 1], &[extra_keys]].concat(), dtype, sum.device())?;
            sum = cat(&[zeros, sum], D::Minus1)?;
        }
        Ok(Some(sum))
    }
}

/// `mask` as what is added to the scores: a u8 one becomes −∞ where it hides a key.
fn additive(mask: &Tensor, dtype: DType) -> Result<Tensor> {
    const KERNEL: Kernel = Kernel::map::<Hidden, _, _, _>();
    if mask.dtype().is_float() {
        return to_dtype(mask, dtype);
    }
    let [added] = Launch::new(NAME, &KERNEL, mask).read(mask)?.write(dtype).run()?;
    Ok(added.into_tensor())
}

struct Hidden;

impl Map<1, 1, 0> for Hidden {
    const INTEGER_INPUTS: &[usize] = &[0];

    #[inline(always)]
    fn apply<R: Real>([hides]: [R; 1], _: [R; 0]) -> [R; 1] {
        [R::select(hides.equals(0.0), 0.0, f64::NEG_INFINITY)]
    }
}
