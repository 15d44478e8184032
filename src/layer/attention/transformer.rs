//! An encoder and a decoder together.

use candle_core::{Result, Tensor};

use super::block::{Source, builders};
use super::decoder::TransformerDecoderLayerOptions;
use super::encoder::TransformerEncoderLayerOptions;
use super::masks::AttentionMasks;
use super::stacks::{
    MAX_LAYERS, TransformerDecoder, TransformerDecoderOptions, TransformerEncoder, TransformerEncoderOptions,
};
use crate::activation::{Activation, ReLU};
use crate::config::{Options, options, require};
use crate::init::{Init, XavierOptions};
use crate::layer::linear::Linear;
use crate::layer::norm::LayerNormOptions;
use crate::random::Generator;
use crate::tree::{Layer, Mode, display_as_layer, stored_mode};

options! {
    /// The options of a [`Transformer`].
    TransformerOptions {
        /// The last size of the inputs and of the output.
        d_model: usize = 512,
        /// How many heads share that.
        nhead: usize = 8,
        /// The encoder's layers, at most 1,024.
        num_encoder_layers: usize = 6,
        /// The decoder's, likewise.
        num_decoder_layers: usize = 6,
        /// The size inside each feed-forward network.
        dim_feedforward: usize = 2048,
        /// The chance of each dropout, in training.
        dropout: f64 = 0.1,
        /// The activation inside each feed-forward network.
        activation: Activation as impl Into<Activation> = ReLU::default().into(),
        /// What the norms add to the variance.
        layer_norm_eps: f64 = 1e-5,
        /// Whether inputs and outputs are `(batch, length, size)`, and not `(length, batch, size)`.
        batch_first: bool = false,
        /// Whether each norm begins its branch, instead of following the residual sum.
        norm_first: bool = false,
        /// Whether the linear layers and the norms have biases.
        bias: bool = true,
    }
    check {
        require!((1..=MAX_LAYERS).contains(&num_encoder_layers), num_encoder_layers, "from 1 to {MAX_LAYERS}");
        require!((1..=MAX_LAYERS).contains(&num_decoder_layers), num_decoder_layers, "from 1 to {MAX_LAYERS}");
        TransformerEncoderLayerOptions {
            d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps, batch_first, norm_first, bias,
        }
        .check()?;
    }
}

builders!(TransformerOptions, Transformer);

impl TransformerOptions {
    fn stacks(&self) -> (TransformerEncoderOptions, TransformerDecoderOptions) {
        let Self { d_model, nhead, dim_feedforward, dropout, layer_norm_eps, batch_first, norm_first, bias, .. } =
            *self;
        // The two kinds of layer have the same fields.
        macro_rules! layer {
            ($options:ident) => {{
                let activation = self.activation.clone();
                $options {
                    d_model,
                    nhead,
                    dim_feedforward,
                    dropout,
                    activation,
                    layer_norm_eps,
                    batch_first,
                    norm_first,
                    bias,
                }
            }};
        }
        let encoder = TransformerEncoderOptions::new(layer!(TransformerEncoderLayerOptions), self.num_encoder_layers);
        let decoder = TransformerDecoderOptions::new(layer!(TransformerDecoderLayerOptions), self.num_decoder_layers);
        let norm = LayerNormOptions::new(vec![d_model]).eps(layer_norm_eps).bias(bias);
        (encoder.norm(norm.clone()), decoder.norm(norm))
    }
}

/// An encoder, and a decoder that attends to its output. Each ends in a norm. It has no embeddings and no head.
///
/// `build` draws every matrix by Xavier's uniform scheme, as PyTorch does.
#[derive(Clone, Debug)]
pub struct Transformer {
    options: TransformerOptions,
    encoder: TransformerEncoder,
    decoder: TransformerDecoder,
    mode: Mode,
}

impl Transformer {
    fn new(options: &TransformerOptions, mut source: Source) -> Result<Self> {
        let options = options.clone().checked("Transformer")?;
        let (encoder, decoder) = options.stacks();
        let encoder = TransformerEncoder::new(&encoder, source.child("encoder"))?;
        let decoder = TransformerDecoder::new(&decoder, source.child("decoder"))?;
        let mut transformer = Self { options, encoder, decoder, mode: Mode::default() };
        if let Source::Drawn { generator, .. } = source {
            transformer.reset_after_children(generator)?;
        }
        Ok(transformer)
    }

    /// The options.
    pub fn options(&self) -> &TransformerOptions {
        &self.options
    }

    /// The encoder. When a model generates, this runs once and the decoder runs for each token.
    pub fn encoder(&self) -> &TransformerEncoder {
        &self.encoder
    }

    /// The decoder.
    pub fn decoder(&self) -> &TransformerDecoder {
        &self.decoder
    }

    /// The decoder's output, in the mode that [`train`](Layer::train) or [`eval`](Layer::eval) stored.
    ///
    /// Usually `src_masks` and `memory_masks` both have the source's `key_padding_mask`, and `tgt_masks` are causal.
    pub fn forward(
        &self,
        src: &Tensor,
        tgt: &Tensor,
        src_masks: AttentionMasks,
        tgt_masks: AttentionMasks,
        memory_masks: AttentionMasks,
    ) -> Result<Tensor> {
        self.run(src, tgt, [src_masks, tgt_masks, memory_masks], None)
    }

    /// [`forward`](Self::forward) in the given mode.
    pub fn forward_t(
        &self,
        src: &Tensor,
        tgt: &Tensor,
        src_masks: AttentionMasks,
        tgt_masks: AttentionMasks,
        memory_masks: AttentionMasks,
        train: bool,
    ) -> Result<Tensor> {
        self.run(src, tgt, [src_masks, tgt_masks, memory_masks], Some(train))
    }

    fn run(&self, src: &Tensor, tgt: &Tensor, masks: [AttentionMasks; 3], train: Option<bool>) -> Result<Tensor> {
        let [src_masks, decoder_masks @ ..] = masks;
        // The memory will have the source's shape.
        self.decoder.layers()[0].check(tgt, src, decoder_masks)?;
        self.decoder.run(tgt, &self.encoder.run(src, src_masks, train)?, decoder_masks, train)
    }
}

impl Layer for Transformer {
    stored_mode!();
    crate::impl_layer!(@members encoder: Parameter, decoder: Parameter,);

    fn reset_after_children(&mut self, generator: &mut Generator) -> Result<()> {
        for (name, parameter) in self.named_parameters() {
            if parameter.rank() > 1 && !name.contains(".lora_") {
                Init::XavierUniform(XavierOptions::default()).fill(&parameter, generator)?;
            }
        }
        // DoRA's magnitudes follow their weights.
        self.apply(&mut |_, layer| {
            layer.downcast_mut::<Linear>().map_or(Ok(()), |linear| linear.reset_after_children(generator))
        })
    }
}

display_as_layer!(Transformer);
