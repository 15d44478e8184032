//! Attention of tensors `(batch, length, heads, size)`.

use candle_core::{DType, Device, Result, Tensor, WithDType};
use candle_nn::attention::AttnMask;

use super::scores::Scores;
use crate::ops::{contiguous, to_dtype};
use crate::tensor::upload;

/// `softmax(q · kᵀ · softmax_scale + mask) · v`, as `(batch, heads, length, size)`.
///
/// `k` and `v` may have fewer heads. `max_bias` gives the heads ALiBi's slopes. A `softcap` turns each score `s` into
/// `softcap · tanh(s / softcap)`.
///
/// As in candle-nn, a batch of one gives f32, and its causal mask has the first query at key `kv_offset`. A larger
/// batch gives the dtype of its input. There, and for a lone query, the last query is at the last key.
pub fn flash_attn<T: WithDType>(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    attn_mask: AttnMask,
    max_bias: Option<f32>,
    softcap: Option<f32>,
) -> Result<Tensor> {
    let (batch, queries, heads, _) = q.dims4()?;
    let keys = k.dim(1)?;
    let dtype = if batch == 1 { DType::F32 } else { q.dtype() };
    // Our `transpose` would copy what one of candle's ops has made.
    let [q, k, v] = [q, k, v].map(|x| to_dtype(x, dtype)?.transpose(1, 2));
    let q = q?;
    let mut scores = Scores::new([&q, &k?, &v?], softmax_scale)?;
    scores.softcap = softcap.filter(|&softcap| softcap != 0.0);
    if attn_mask.is_causal() {
        scores.ahead = Some(0);
        if batch == 1 && queries > 1 {
            scores.shift = attn_mask.kv_offset().min(keys) as isize;
        }
    }

    if let AttnMask::Mask(mask) = &attn_mask {
        scores.set_mask(mask)?;
    }
    if let Some(max_bias) = max_bias.filter(|&max_bias| max_bias > 0.0) {
        let slopes = alibi_slopes(max_bias, heads, q.device())?;
        // For one sequence that isn't causal, candle-nn's slopes only scale the mask.
        let is_by_distance = attn_mask.is_causal() || (batch > 1 && matches!(attn_mask, AttnMask::None));
        if is_by_distance { scores.set_alibi(&slopes)? } else { scores.scale_bias(&slopes)? }
    }
    contiguous(&to_dtype(&scores.attend()?, dtype)?)
}

fn alibi_slopes(max_bias: f32, heads: usize, device: &Device) -> Result<Tensor> {
    let step = max_bias / heads.next_power_of_two() as f32;
    let slopes = (1..=heads).map(|head| (-step * head as f32).exp2());
    upload(&Tensor::from_iter(slopes, &Device::Cpu)?, device)
}

/// Attention with any mask.
pub mod standard {
    use candle_core::{Result, Tensor, WithDType};
    use candle_nn::attention::AttnMask;

    use crate::nn::attention::cpu_flash::flash_attn;

    /// [`flash_attn`] with this mask, or with none.
    pub fn run_flash_attn_cpu<T: WithDType>(
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
        mask: Option<&Tensor>,
        softmax_scale: f32,
        max_bias: Option<f32>,
        softcap: Option<f32>,
    ) -> Result<Tensor> {
        let mask = mask.cloned().map_or(AttnMask::None, AttnMask::Mask);
        flash_attn::<T>(q, k, v, softmax_scale, mask, max_bias, softcap)
    }
}

/// Causal attention.
pub mod causal {
    use candle_core::{Result, Tensor, WithDType};
    use candle_nn::attention::AttnMask;
    pub use candle_nn::attention::cpu_flash::causal::causal_decode_f32_interleaved;

    use crate::nn::attention::cpu_flash::flash_attn;

    /// [`flash_attn`] with a causal mask.
    pub fn run_causal_attn_cpu<T: WithDType>(
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
        softmax_scale: f32,
        kv_offset: usize,
        max_bias: Option<f32>,
        softcap: Option<f32>,
    ) -> Result<Tensor> {
        flash_attn::<T>(q, k, v, softmax_scale, AttnMask::causal_with_offset(kv_offset), max_bias, softcap)
    }
}

/// Attention of packed sequences.
pub mod varlen {
    pub use crate::nn::attention::varlen::flash_attn_varlen_unfused as flash_attn_varlen_cpu;
}
