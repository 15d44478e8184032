//! Attention as a function of tensors.

use candle_core::{Result, Tensor};

use crate::autograd::replayable_key;
use crate::config::{Options, choice, options, require};
use crate::ops::AttentionCall;
use crate::random::Stream;

choice! {
    /// Which key is at a query's own position, where their numbers differ.
    CausalAlignment, "alignment" {
        /// The first query is at the first key, as with PyTorch's `is_causal`.
        TopLeft = "top_left",
        /// The last query is at the last key, as when the earlier keys come from a cache.
        BottomRight = "bottom_right",
    }
}

options! {
    /// The options of [`scaled_dot_product_attention`].
    #[derive(Copy)]
    AttentionOptions {
        /// The chance that a weight is zeroed. It always applies, so give 0 in evaluation.
        dropout_p: f64 = 0.0,
        /// Whether a query sees no key past its own position. A mask applies as well.
        is_causal: bool = false,
        /// What the scores are multiplied by. With none, `1 / √size`.
        scale: Option<f64> as f64 = None,
        /// Whether the key and the value may have fewer heads than the query. Each serves an equal run of them.
        enable_gqa: bool = false,
        /// Where `is_causal` and `sliding_window` count from.
        alignment: CausalAlignment = CausalAlignment::TopLeft,
        /// A query sees only keys that are fewer than this many positions from its own.
        sliding_window: Option<usize> as usize = None,
        /// The seed of the dropout. With none, each call takes a fresh one from the system.
        seed: Option<u64> as u64 = None,
    }
    check {
        require!((0.0..=1.0).contains(&dropout_p), dropout_p, "from 0 to 1");
        require!(scale.is_none_or(f64::is_finite), scale, "finite");
        require!(sliding_window != Some(0), sliding_window, "at least 1");
    }
}

/// `softmax(query · keyᵀ · scale + mask) · value`, in memory that is linear in the length, in the backward pass too.
///
/// | Tensor | Shape |
/// |---|---|
/// | `query` | `(..., heads, queries, size)` |
/// | `key` | `(..., heads, keys, size)` |
/// | `value` | `(..., heads, keys, value_size)` |
/// | `mask` | any that broadcasts to `(..., heads, queries, keys)` |
/// | the result | `(..., heads, queries, value_size)` |
///
/// All but the last two dimensions broadcast, and may be missing. A mask is u8, where 1 attends, or any float, which is
/// added and gets a gradient if it is tracked. A query that sees no key gives zeros.
///
/// The result lies in memory as the query does. So heads that were split off by a
/// [`transpose`](crate::functional::transpose) need no `contiguous`, and are joined again without a copy.
pub fn scaled_dot_product_attention(
    query: &Tensor,
    key: &Tensor,
    value: &Tensor,
    mask: Option<&Tensor>,
    options: AttentionOptions,
) -> Result<Tensor> {
    let options = options.checked("scaled_dot_product_attention")?;
    options.call(query, key, value, mask, || Stream::new(options.seed).next_key())?.output()
}

impl AttentionOptions {
    /// `draw` gives the key of the dropout, once the tensors have been accepted.
    pub(super) fn call(
        &self,
        query: &Tensor,
        key: &Tensor,
        value: &Tensor,
        mask: Option<&Tensor>,
        draw: impl FnOnce() -> u64,
    ) -> Result<AttentionCall> {
        let mut call = AttentionCall::new(query, key, value, mask, self.enable_gqa)?;
        if let Some(scale) = self.scale {
            call.set_scale(scale);
        }
        let shift = match self.alignment {
            CausalAlignment::TopLeft => 0,
            CausalAlignment::BottomRight => call.keys() as isize - call.queries() as isize,
        };
        let reach = self.sliding_window.map_or(usize::MAX, |window| window - 1);
        call.set_band(shift, reach, if self.is_causal { 0 } else { reach });
        if self.dropout_p > 0.0 {
            call.set_dropout(self.dropout_p, replayable_key(draw));
        }
        Ok(call)
    }
}
