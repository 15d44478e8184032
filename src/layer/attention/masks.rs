//! The masks of the attention layers, and their sum.

use candle_core::{D, DType, Result, Tensor, bail};

use crate::backend::{Kernel, Launch, filled, numbers};
use crate::formula::{Map, Real, Row, RowMap, pass};
use crate::ops::{add, cat, check_mask, reshape};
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

/// Those of one call.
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

    /// A mask to add to scores of shape `(batch, heads, queries, keys + extra_keys)`, and whether they are causal too.
    /// Every query sees the extra keys.
    pub(super) fn merged(&self, query: &Tensor, sizes: Sizes, extra_keys: usize) -> Result<(Option<Tensor>, bool)> {
        let Sizes { heads, queries, keys, .. } = sizes;
        let batch = sizes.batch.unwrap_or(1);
        let mut masks = Vec::new();
        if let Some(mask) = self.attn_mask {
            masks.push(if mask.rank() == 3 { reshape(mask, (batch, heads, queries, keys))? } else { mask.clone() });
        }
        if let Some(mask) = self.key_padding_mask {
            masks.push(reshape(mask, (batch, 1, 1, keys))?);
        }
        let dtype = masks.iter().map(Tensor::dtype).find(DType::is_float).unwrap_or(query.dtype());
        let mut masks: Vec<Tensor> = masks.iter().map(|mask| to_add(mask, dtype)).collect::<Result<_>>()?;
        if self.is_causal && extra_keys > 0 {
            masks.push(causal(query, sizes, dtype)?);
        }

        let Some(first) = masks.pop() else { return Ok((None, self.is_causal)) };
        let sum = masks.iter().try_fold(first, |sum, mask| add(&sum, mask))?;
        if extra_keys == 0 {
            return Ok((Some(sum), self.is_causal));
        }
        let zeros = filled(0.0, [&sum.dims()[..sum.rank() - 1], &[extra_keys]].concat(), dtype, sum.device())?;
        Ok((Some(cat(&[sum, zeros], D::Minus1)?), false))
    }
}

fn to_add(mask: &Tensor, dtype: DType) -> Result<Tensor> {
    const KERNEL: Kernel = Kernel::map::<Hidden, _, _, _>();
    if mask.dtype().is_float() {
        return mask.to_dtype(dtype);
    }
    let [added] = Launch::new(NAME, &KERNEL, mask).read(mask)?.write(dtype).run()?;
    Ok(added.into_tensor())
}

fn causal(query: &Tensor, Sizes { queries, keys, .. }: Sizes, dtype: DType) -> Result<Tensor> {
    const KERNEL: Kernel = Kernel::rows::<Later, _, _>();
    let positions = numbers(queries, compute_dtype(dtype), query.device())?.unsqueeze(1)?;
    let positions = positions.broadcast_as((queries, keys))?;
    let [mask] = Launch::new(NAME, &KERNEL, &positions).read(&positions)?.write(dtype).run()?;
    Ok(mask.into_tensor())
}

struct Hidden;

impl Map<1, 1, 0> for Hidden {
    const INTEGER_INPUTS: &[usize] = &[0];

    #[inline(always)]
    fn apply<R: Real>([hides]: [R; 1], _: [R; 0]) -> [R; 1] {
        [R::select(hides.equals(0.0), 0.0, f64::NEG_INFINITY)]
    }
}

struct Later;

impl RowMap<2, 0> for Later {
    const NUMBERS_COLUMNS: bool = true;

    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 2>, _: [R; 0]) {
        pass!(row.write(|[query, key]| ([R::select(key.greater(query), f64::NEG_INFINITY, 0.0)], [])));
    }
}
