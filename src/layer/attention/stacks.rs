//! A transformer's encoder and its decoder: some layers, and perhaps a norm.

use std::ops::RangeInclusive;

use candle_core::{Module, ModuleT, Result, Tensor};

use super::block::{Source, builders};
use super::decoder::{TransformerDecoderLayer, TransformerDecoderLayerOptions};
use super::encoder::{TransformerEncoderLayer, TransformerEncoderLayerOptions};
use super::masks::AttentionMasks;
use crate::config::{Checked, Options, options, require};
use crate::layer::norm::{LayerNorm, LayerNormOptions};
use crate::layer::outline::{Dims, Fitted, Outline};
use crate::tree::{Layer, Mode, display_as_layer, stored_mode};

pub const MAX_LAYERS: usize = 1024;

options! {
    /// The options of a [`TransformerEncoder`].
    TransformerEncoderOptions(
        /// Those of each layer.
        encoder_layer: TransformerEncoderLayerOptions,
        /// How many there are, at most 1,024.
        num_layers: usize,
    ) {
        /// A norm after the last, which layers with `norm_first` need.
        norm: Option<LayerNormOptions> as LayerNormOptions = None,
        /// PyTorch's flag. It changes nothing here: padding is computed in evaluation as in training.
        enable_nested_tensor: bool = true,
        /// PyTorch's flag. It changes nothing here.
        mask_check: bool = true,
    }
    check { check_stack(num_layers, norm, encoder_layer.d_model)?; }
}

options! {
    /// The options of a [`TransformerDecoder`].
    TransformerDecoderOptions(
        /// Those of each layer.
        decoder_layer: TransformerDecoderLayerOptions,
        /// How many there are, at most 1,024.
        num_layers: usize,
    ) {
        /// A norm after the last, which layers with `norm_first` need.
        norm: Option<LayerNormOptions> as LayerNormOptions = None,
    }
    check { check_stack(num_layers, norm, decoder_layer.d_model)?; }
}

fn check_stack(num_layers: usize, norm: Option<LayerNormOptions>, d_model: usize) -> Checked {
    require!((1..=MAX_LAYERS).contains(&num_layers), num_layers, "from 1 to {MAX_LAYERS}");
    let fits = norm.as_ref().is_none_or(|norm| norm.normalized_shape == [d_model]);
    require!(fits, norm, "over d_model ({d_model})");
    Ok(())
}

builders!(TransformerEncoderOptions, TransformerEncoder);
builders!(TransformerDecoderOptions, TransformerDecoder);

/// [`TransformerEncoderLayer`]s, one after another. As in PyTorch, they all start with the same weights.
#[derive(Clone, Debug)]
pub struct TransformerEncoder {
    options: TransformerEncoderOptions,
    layers: Vec<TransformerEncoderLayer>,
    norm: Option<LayerNorm>,
    mode: Mode,
}

/// [`TransformerDecoderLayer`]s, one after another. As in PyTorch, they all start with the same weights.
#[derive(Clone, Debug)]
pub struct TransformerDecoder {
    options: TransformerDecoderOptions,
    layers: Vec<TransformerDecoderLayer>,
    norm: Option<LayerNorm>,
    mode: Mode,
}

/// Layers that draw the same weights, and whose dropouts have seeds of their own.
fn copies<L>(count: usize, mut source: Source, new: impl Fn(Source) -> Result<L>) -> Result<Vec<L>> {
    let start = if let Source::Drawn { generator, .. } = &source { Some((**generator).clone()) } else { None };
    let layer = |index| {
        if let (Source::Drawn { generator, .. }, Some(start)) = (&mut source, &start) {
            generator.rewind_draws_to(start);
        }
        new(source.child(index))
    };
    (0..count).map(layer).collect()
}

fn normalised(x: Tensor, norm: &Option<LayerNorm>) -> Result<Tensor> {
    match norm {
        Some(norm) => norm.forward(&x),
        None => Ok(x),
    }
}

impl TransformerEncoder {
    pub(super) fn new(options: &TransformerEncoderOptions, mut source: Source) -> Result<Self> {
        let options = options.clone().checked("TransformerEncoder")?;
        let layer = |source: Source| TransformerEncoderLayer::new(&options.encoder_layer, source);
        let layers = copies(options.num_layers, source.child("layers"), layer)?;
        let norm = options.norm.as_ref().map(|norm| source.norm("norm", norm)).transpose()?;
        Ok(Self { options, layers, norm, mode: Mode::default() })
    }

    /// The options.
    pub fn options(&self) -> &TransformerEncoderOptions {
        &self.options
    }

    /// The layers.
    pub fn layers(&self) -> &[TransformerEncoderLayer] {
        &self.layers
    }

    /// The forward pass with no mask, in the mode that [`train`](Layer::train) or [`eval`](Layer::eval) stored.
    pub fn forward(&self, src: &Tensor) -> Result<Tensor> {
        self.forward_masked(src, AttentionMasks::default())
    }

    /// The forward pass in the stored mode, in which every layer gets these masks.
    pub fn forward_masked(&self, src: &Tensor, masks: AttentionMasks) -> Result<Tensor> {
        self.run(src, masks, None)
    }

    /// [`forward_masked`](Self::forward_masked) in the given mode.
    pub fn forward_masked_t(&self, src: &Tensor, masks: AttentionMasks, train: bool) -> Result<Tensor> {
        self.run(src, masks, Some(train))
    }

    pub(super) fn run(&self, src: &Tensor, masks: AttentionMasks, train: Option<bool>) -> Result<Tensor> {
        normalised(self.layers.iter().try_fold(src.clone(), |x, layer| layer.run(&x, masks, train))?, &self.norm)
    }
}

impl TransformerDecoder {
    pub(super) fn new(options: &TransformerDecoderOptions, mut source: Source) -> Result<Self> {
        let options = options.clone().checked("TransformerDecoder")?;
        let layer = |source: Source| TransformerDecoderLayer::new(&options.decoder_layer, source);
        let layers = copies(options.num_layers, source.child("layers"), layer)?;
        let norm = options.norm.as_ref().map(|norm| source.norm("norm", norm)).transpose()?;
        Ok(Self { options, layers, norm, mode: Mode::default() })
    }

    /// The options.
    pub fn options(&self) -> &TransformerDecoderOptions {
        &self.options
    }

    /// The layers.
    pub fn layers(&self) -> &[TransformerDecoderLayer] {
        &self.layers
    }

    /// The forward pass in the stored mode, with the arguments of [`TransformerDecoderLayer::forward`].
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

    pub(super) fn run(
        &self,
        tgt: &Tensor,
        memory: &Tensor,
        masks: [AttentionMasks; 2],
        train: Option<bool>,
    ) -> Result<Tensor> {
        let through = |x: Tensor, layer: &TransformerDecoderLayer| layer.run(&x, memory, masks, train);
        normalised(self.layers.iter().try_fold(tgt.clone(), through)?, &self.norm)
    }
}

impl ModuleT for TransformerEncoder {
    fn forward_t(&self, src: &Tensor, train: bool) -> Result<Tensor> {
        self.forward_masked_t(src, AttentionMasks::default(), train)
    }
}

impl Layer for TransformerEncoder {
    stored_mode!();
    crate::impl_layer!(@members layers: Parameter, norm: Parameter,);
}

impl Layer for TransformerDecoder {
    stored_mode!();
    crate::impl_layer!(@members layers: Parameter, norm: Parameter,);
}

display_as_layer!(TransformerEncoder);
display_as_layer!(TransformerDecoder);

impl Outline for TransformerEncoderOptions {
    fn stored_elements(&self) -> usize {
        let of_layers = self.encoder_layer.stored_elements().saturating_mul(self.num_layers);
        of_layers.saturating_add(self.norm.as_ref().map_or(0, Outline::stored_elements))
    }

    fn stacked_layers(&self) -> usize {
        self.num_layers
    }

    fn ranks(&self) -> RangeInclusive<usize> {
        self.encoder_layer.ranks()
    }

    fn output_dims(&self, dims: Dims) -> Fitted<Dims> {
        self.encoder_layer.output_dims(dims)
    }
}
