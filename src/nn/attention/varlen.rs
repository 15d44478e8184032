//! Attention of sequences of unequal lengths, packed end to end.

use candle_core::{Result, Tensor, bail};

use super::scores::Scores;
use crate::ops::{cat, contiguous, narrow, squeeze, transpose, unsqueeze};
use crate::tensor::elements;

const NAME: &str = "flash_attn_varlen";

/// Attention within each sequence of `q`, `k` and `v`, which are `(total length, heads, size)`, as the result is.
///
/// `seqlens_q` and `seqlens_k` have the lengths. A sequence's last query is at its last key, and the window counts
/// from there. With only a `window_size_left`, a query sees no key past its own. `alibi_slopes` has one for each head.
#[expect(clippy::too_many_arguments, reason = "candle-nn's signature")]
pub fn flash_attn_varlen_unfused(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    if seqlens_q.dims1()? != seqlens_k.dims1()? {
        bail!("{NAME}: seqlens_q has shape {:?}, but seqlens_k has {:?}", seqlens_q.dims(), seqlens_k.dims())
    }
    let key_lengths = elements(seqlens_k)?;
    let queries = sequences(q, &elements(seqlens_q)?)?;
    let keys = sequences(k, &key_lengths)?;
    let values = sequences(v, &key_lengths)?;

    let mut outputs = Vec::new();
    for ((query, key), value) in queries.iter().zip(&keys).zip(&values) {
        let mut scores = Scores::new([query, key, value], softmax_scale)?;
        if causal && scores.shift < 0 {
            bail!("{NAME}: a causal sequence has {} queries, but only {} keys", query.dim(2)?, key.dim(2)?)
        }
        scores.behind = window_size_left;
        scores.ahead = if causal { Some(0) } else { window_size_right.or(window_size_left.map(|_| 0)) };
        if let Some(slopes) = alibi_slopes {
            scores.set_alibi(slopes)?;
        }
        outputs.push(transpose(&squeeze(&scores.attend()?, 0)?, 0, 1)?);
    }
    if outputs.is_empty() { Ok(q.clone()) } else { contiguous(&cat(&outputs, 0)?) }
}

/// The parts of `packed`, each as `(1, heads, length, size)`.
fn sequences(packed: &Tensor, lengths: &[u32]) -> Result<Vec<Tensor>> {
    let lengths = lengths.iter().map(|&length| length as usize);
    let total: usize = lengths.clone().sum();
    if total != packed.dims3()?.0 {
        bail!("{NAME}: the lengths add up to {total}, but a tensor has shape {:?}", packed.dims())
    }
    let by_head = unsqueeze(&transpose(packed, 0, 1)?, 0)?;
    let mut end = 0;
    let next = |length: usize| {
        end += length;
        narrow(&by_head, 2, end - length, length)
    };
    lengths.map(next).collect()
}
