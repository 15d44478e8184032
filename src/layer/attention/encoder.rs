//! One layer of a transformer's encoder.

use std::ops::RangeInclusive;

use candle_core::{ModuleT, Result, Tensor};

use super::block::{Pass, Source, transformer_options};
use super::masks::AttentionMasks;
use super::multihead::MultiheadAttention;
use crate::activation::{Activation, Dropout};
use crate::config::Options;
use crate::layer::linear::Linear;
use crate::layer::norm::LayerNorm;
use crate::layer::outline::{Dims, Fitted, Outline, expect_channels};
use crate::tree::{Layer, Mode, display_as_layer, stored_mode};

transformer_options!(TransformerEncoderLayerOptions, TransformerEncoderLayer);

/// Self-attention and then a feed-forward network, each in a residual branch with a norm.
///
/// Inputs are `(length, batch, d_model)`, `(batch, length, d_model)` with `batch_first`, or `(length, d_model)`.
#[derive(Clone, Debug)]
pub struct TransformerEncoderLayer {
    options: TransformerEncoderLayerOptions,
    self_attn: MultiheadAttention,
    linear1: Linear,
    dropout: Dropout,
    linear2: Linear,
    norm1: LayerNorm,
    norm2: LayerNorm,
    dropout1: Dropout,
    dropout2: Dropout,
    activation: Activation,
    mode: Mode,
}

impl TransformerEncoderLayer {
    pub(super) fn new(options: &TransformerEncoderLayerOptions, mut source: Source) -> Result<Self> {
        let options = options.clone().checked("TransformerEncoderLayer")?;
        let parts = options.parts();
        let source = &mut source;
        let self_attn = parts.attention("self_attn", source)?;
        let [linear1, linear2] = parts.linears(source)?;
        Ok(Self {
            options,
            self_attn,
            linear1,
            dropout: parts.dropout(source)?,
            linear2,
            norm1: parts.norm("norm1", source)?,
            norm2: parts.norm("norm2", source)?,
            dropout1: parts.dropout(source)?,
            dropout2: parts.dropout(source)?,
            activation: parts.activation(source)?,
            mode: Mode::default(),
        })
    }

    /// The options.
    pub fn options(&self) -> &TransformerEncoderLayerOptions {
        &self.options
    }

    /// The forward pass with no mask, in the mode that [`train`](Layer::train) or [`eval`](Layer::eval) stored.
    pub fn forward(&self, src: &Tensor) -> Result<Tensor> {
        self.forward_masked(src, AttentionMasks::default())
    }

    /// The forward pass in the stored mode. The masks are PyTorch's `src_mask`, `src_key_padding_mask` and `is_causal`.
    pub fn forward_masked(&self, src: &Tensor, masks: AttentionMasks) -> Result<Tensor> {
        self.run(src, masks, None)
    }

    /// [`forward_masked`](Self::forward_masked) in the given mode.
    pub fn forward_masked_t(&self, src: &Tensor, masks: AttentionMasks, train: bool) -> Result<Tensor> {
        self.run(src, masks, Some(train))
    }

    pub(super) fn run(&self, x: &Tensor, masks: AttentionMasks, train: Option<bool>) -> Result<Tensor> {
        self.self_attn.check([x; 3], &masks)?;
        let pass = Pass { norm_first: self.options.norm_first, train };
        let x = pass.residual(x, &self.norm1, &self.dropout1, |x| pass.attend(&self.self_attn, x, x, masks))?;
        pass.residual(&x, &self.norm2, &self.dropout2, |x| {
            pass.feed_forward(x, [&self.linear1, &self.linear2], &self.activation, &self.dropout)
        })
    }
}

impl ModuleT for TransformerEncoderLayer {
    fn forward_t(&self, src: &Tensor, train: bool) -> Result<Tensor> {
        self.forward_masked_t(src, AttentionMasks::default(), train)
    }
}

impl Layer for TransformerEncoderLayer {
    stored_mode!();
    crate::impl_layer!(@members
        self_attn: Parameter, linear1: Parameter, dropout: Parameter, linear2: Parameter,
        norm1: Parameter, norm2: Parameter, dropout1: Parameter, dropout2: Parameter, activation: Parameter,
    );

    fn own_settings(&self) -> String {
        format!("norm_first={}", self.options.norm_first)
    }
}

display_as_layer!(TransformerEncoderLayer);

impl Outline for TransformerEncoderLayerOptions {
    fn stored_elements(&self) -> usize {
        self.parts().stored_elements(1)
    }

    fn ranks(&self) -> RangeInclusive<usize> {
        2..=3
    }

    fn output_dims(&self, mut dims: Dims) -> Fitted<Dims> {
        let last = dims.len() - 1;
        expect_channels(&mut dims[last], "d_model", self.d_model).map(|()| dims)
    }
}
