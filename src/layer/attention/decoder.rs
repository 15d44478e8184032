//! One layer of a transformer's decoder.

use candle_core::{Result, Tensor};

use super::block::{Pass, Source, transformer_options};
use super::masks::AttentionMasks;
use super::multihead::MultiheadAttention;
use crate::activation::{Activation, Dropout};
use crate::config::Options;
use crate::layer::linear::Linear;
use crate::layer::norm::LayerNorm;
use crate::tree::{Layer, Mode, display_as_layer, stored_mode};

transformer_options!(TransformerDecoderLayerOptions, TransformerDecoderLayer);

/// Self-attention, attention to an encoder's output, and a feed-forward network, each in a residual branch with a norm.
///
/// Inputs are `(length, batch, d_model)`, `(batch, length, d_model)` with `batch_first`, or `(length, d_model)`.
#[derive(Clone, Debug)]
pub struct TransformerDecoderLayer {
    options: TransformerDecoderLayerOptions,
    self_attn: MultiheadAttention,
    multihead_attn: MultiheadAttention,
    linear1: Linear,
    dropout: Dropout,
    linear2: Linear,
    norm1: LayerNorm,
    norm2: LayerNorm,
    norm3: LayerNorm,
    dropout1: Dropout,
    dropout2: Dropout,
    dropout3: Dropout,
    activation: Activation,
    mode: Mode,
}

impl TransformerDecoderLayer {
    pub(super) fn new(options: &TransformerDecoderLayerOptions, mut source: Source) -> Result<Self> {
        let options = options.clone().checked("TransformerDecoderLayer")?;
        let parts = options.parts();
        let source = &mut source;
        let self_attn = parts.attention("self_attn", source)?;
        let multihead_attn = parts.attention("multihead_attn", source)?;
        let [linear1, linear2] = parts.linears(source)?;
        Ok(Self {
            options,
            self_attn,
            multihead_attn,
            linear1,
            dropout: parts.dropout(source)?,
            linear2,
            norm1: parts.norm("norm1", source)?,
            norm2: parts.norm("norm2", source)?,
            norm3: parts.norm("norm3", source)?,
            dropout1: parts.dropout(source)?,
            dropout2: parts.dropout(source)?,
            dropout3: parts.dropout(source)?,
            activation: parts.activation(source)?,
            mode: Mode::default(),
        })
    }

    /// The options.
    pub fn options(&self) -> &TransformerDecoderLayerOptions {
        &self.options
    }

    /// The forward pass in the mode that [`train`](Layer::train) or [`eval`](Layer::eval) stored. `tgt_masks` are
    /// PyTorch's `tgt_mask`, `tgt_key_padding_mask` and `tgt_is_causal`, and `memory_masks` are the memory's three.
    pub fn forward(
        &self,
        tgt: &Tensor,
        memory: &Tensor,
        tgt_masks: AttentionMasks,
        memory_masks: AttentionMasks,
    ) -> Result<Tensor> {
        self.run(tgt, memory, [tgt_masks, memory_masks], None)
    }

    /// [`forward`](Self::forward) in the given mode.
    pub fn forward_t(
        &self,
        tgt: &Tensor,
        memory: &Tensor,
        tgt_masks: AttentionMasks,
        memory_masks: AttentionMasks,
        train: bool,
    ) -> Result<Tensor> {
        self.run(tgt, memory, [tgt_masks, memory_masks], Some(train))
    }

    /// It comes before any dropout advances its random stream.
    pub(super) fn check(&self, x: &Tensor, memory: &Tensor, masks: [AttentionMasks; 2]) -> Result<()> {
        self.self_attn.check([x; 3], &masks[0])?;
        self.multihead_attn.check([x, memory, memory], &masks[1]).map(drop)
    }

    pub(super) fn run(
        &self,
        x: &Tensor,
        memory: &Tensor,
        masks: [AttentionMasks; 2],
        train: Option<bool>,
    ) -> Result<Tensor> {
        let [own_masks, memory_masks] = masks;
        self.check(x, memory, masks)?;
        let pass = Pass { norm_first: self.options.norm_first, train };
        let x = pass.residual(x, &self.norm1, &self.dropout1, |x| pass.attend(&self.self_attn, x, x, own_masks))?;
        let x = pass.residual(&x, &self.norm2, &self.dropout2, |x| {
            pass.attend(&self.multihead_attn, x, memory, memory_masks)
        })?;
        pass.residual(&x, &self.norm3, &self.dropout3, |x| {
            pass.feed_forward(x, [&self.linear1, &self.linear2], &self.activation, &self.dropout)
        })
    }
}

impl Layer for TransformerDecoderLayer {
    stored_mode!();
    crate::impl_layer!(@members
        self_attn: Parameter, multihead_attn: Parameter, linear1: Parameter, dropout: Parameter, linear2: Parameter,
        norm1: Parameter, norm2: Parameter, norm3: Parameter,
        dropout1: Parameter, dropout2: Parameter, dropout3: Parameter, activation: Parameter,
    );

    fn own_settings(&self) -> String {
        format!("norm_first={}", self.options.norm_first)
    }
}

display_as_layer!(TransformerDecoderLayer);
