//! A table of learnt vectors.

use std::ops::RangeInclusive;

use candle_core::{DType, Device, Module, Result, Tensor, bail};
use candle_nn::VarBuilder;

use super::adapter::AdaptableWeight;
use super::outline::{Dims, Fitted, Outline};
use super::parameter::{float_weight, format_note, matrix, stored_parameter};
use crate::backend::{QuantizedWeight, Weight};
use crate::config::{Options, options, require};
use crate::init::{Init, NormalOptions};
use crate::ops::{Lookup, MAX_EMBEDDINGS, linear_by, padding_row};
use crate::random::Generator;
use crate::tree::{Layer, Mode, Visitor, VisitorMut, display_as_layer, stored_mode};

options! {
    /// The options of [`functional::embedding`](crate::functional::embedding).
    #[derive(Copy)]
    EmbeddingFuncOptions {
        /// A row that gets no gradient. A negative one counts from the end.
        padding_idx: Option<i64> as i64 = None,
        /// Each row that is looked up is first shrunk to at most this norm, in the weight itself.
        max_norm: Option<f64> as f64 = None,
        /// The `p` of that norm.
        norm_type: f64 = 2.0,
        /// Whether a row's gradient is divided by the number of its ids in the input.
        scale_grad_by_freq: bool = false,
        /// It changes nothing: candle has no sparse tensors, so the same gradient is dense.
        sparse: bool = false,
    }
    check { require!(max_norm.is_none() || norm_type > 0.0, norm_type, "more than 0"); }
}

options! {
    /// The options of an [`Embedding`].
    #[derive(Copy)]
    EmbeddingOptions(
        /// The number of rows.
        num_embeddings: usize,
        /// The size of each.
        embedding_dim: usize,
    ) {
        /// A row that starts as zeros and gets no gradient. A negative one counts from the end.
        padding_idx: Option<i64> as i64 = None,
        /// Each row that is looked up is first shrunk to at most this norm, in the weight itself.
        max_norm: Option<f64> as f64 = None,
        /// The `p` of that norm.
        norm_type: f64 = 2.0,
        /// Whether a row's gradient is divided by the number of its ids in the input.
        scale_grad_by_freq: bool = false,
        /// It changes nothing: candle has no sparse tensors, so the same gradient is dense.
        sparse: bool = false,
    }
    check {
        require!(num_embeddings <= MAX_EMBEDDINGS, num_embeddings, "at most {MAX_EMBEDDINGS}");
        let is_a_row = padding_idx.is_none_or(|index| padding_row(index, num_embeddings).is_some());
        require!(is_a_row, padding_idx, "within num_embeddings ({num_embeddings})");
        EmbeddingFuncOptions { padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse }.check()?;
    }
}

fn standard_normal() -> Init {
    Init::Normal(NormalOptions::default())
}

impl EmbeddingOptions {
    /// A new layer, whose weight is drawn from `N(0, 1)`.
    pub fn build(&self, dtype: DType, device: &Device, generator: &mut Generator) -> Result<Embedding> {
        let options = self.checked("Embedding")?;
        let weight = matrix(&standard_normal(), [self.num_embeddings, self.embedding_dim], dtype, device, generator)?;
        let layer = Embedding::around(weight, options);
        layer.clear_padding(generator).map(|()| layer)
    }

    /// A layer around the `weight` of `builder`. Its padding row stays as the builder gives it.
    pub fn build_from(&self, builder: VarBuilder) -> Result<Embedding> {
        let options = self.checked("Embedding")?;
        let shape = vec![self.num_embeddings, self.embedding_dim];
        let weight = stored_parameter(&builder, "weight", shape, &standard_normal())?;
        Ok(Embedding::around(weight, options))
    }
}

/// From ids of any shape and integer dtype to their rows of the weight, in one more dimension.
///
/// An id out of range is an error. In training on a GPU it is the step's, or that of
/// [`defer_checks`](crate::defer_checks). The gradient is summed in the order of the ids, and in f32 for half types.
#[derive(Clone, Debug)]
pub struct Embedding {
    options: EmbeddingOptions,
    pub(crate) weight: AdaptableWeight,
    mode: Mode,
}

impl Embedding {
    /// A layer around a weight of shape `(num_embeddings, hidden_size)`, made as candle-nn's is.
    pub fn new(weight: Tensor, hidden_size: usize) -> Self {
        let options = EmbeddingOptions::new(weight.dim(0).unwrap_or_default(), hidden_size);
        Self::around(weight, options)
    }

    /// A layer around a weight that exists, such as one that is tied to an output layer. Its padding row stays as it
    /// is.
    pub fn from_weight(weight: Tensor, options: EmbeddingFuncOptions) -> Result<Self> {
        let EmbeddingFuncOptions { padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse } = options;
        let &[num_embeddings, embedding_dim] = weight.dims() else {
            bail!("Embedding: the weight must be a matrix, but has shape {:?}", weight.dims())
        };
        let options = EmbeddingOptions {
            num_embeddings,
            embedding_dim,
            padding_idx,
            max_norm,
            norm_type,
            scale_grad_by_freq,
            sparse,
        };
        Ok(Self::around(weight, options.checked("Embedding")?))
    }

    /// The options.
    pub fn options(&self) -> &EmbeddingOptions {
        &self.options
    }

    /// The weight. Of a [quantised](crate::quant) layer it is the packed codes, which are integers.
    pub fn weight(&self) -> &Tensor {
        self.stored_weight().tensor()
    }

    /// candle-nn's name for the [`weight`](Self::weight).
    pub fn embeddings(&self) -> &Tensor {
        self.weight()
    }

    /// The whole weight, if it is [quantised](crate::quant).
    pub fn quantized_weight(&self) -> Option<&QuantizedWeight> {
        self.stored_weight().quantized()
    }

    pub(crate) fn stored_weight(&self) -> &Weight {
        self.weight.base()
    }

    /// candle-nn's name for `embedding_dim`.
    pub fn hidden_size(&self) -> usize {
        self.options.embedding_dim
    }

    /// `x · weightᵀ`: the embedding as the output head of a language model, with no second layer to keep tied to it.
    ///
    /// With a [LoRA](crate::lora) adapter it is an error: PEFT's head has no part of that, but a merge would give it one.
    pub fn as_linear(&self, x: &Tensor) -> Result<Tensor> {
        if self.weight.active_adapter().is_some() {
            bail!("as_linear: the embedding has a LoRA adapter; make the head with `Linear::tied_to`")
        }
        linear_by(x, self.stored_weight(), None)
    }

    /// The forward pass, in which `ignored_id` gives zeros.
    pub(crate) fn forward_ignoring(&self, ids: &Tensor, ignored_id: Option<i64>) -> Result<Tensor> {
        let EmbeddingOptions { embedding_dim, padding_idx, max_norm, norm_type, scale_grad_by_freq, .. } = self.options;
        if self.stored_weight().dims().last() != Some(&embedding_dim) {
            bail!(
                "embedding: embedding_dim is {embedding_dim}, but the weight has shape {:?}",
                self.stored_weight().dims()
            )
        }
        let is_training = self.mode.is_training();
        let lookup = Lookup { padding_idx, max_norm, norm_type, scale_grad_by_freq, ignored_id, is_training };
        match self.weight.active_adapter() {
            Some(adapter) => adapter.embedding(ids, self.stored_weight(), lookup),
            None => lookup.apply(ids, self.stored_weight()),
        }
    }

    fn around(weight: Tensor, options: EmbeddingOptions) -> Self {
        Self { options, weight: AdaptableWeight::new(Weight::Float(weight)), mode: Mode::default() }
    }

    fn clear_padding(&self, generator: &mut Generator) -> Result<()> {
        match self.options.padding_idx.and_then(|index| padding_row(index, self.options.num_embeddings)) {
            Some(row) => Init::Zeros.fill(&self.weight().detach().narrow(0, row, 1)?, generator),
            None => Ok(()),
        }
    }
}

/// Shares the weight.
impl From<candle_nn::Embedding> for Embedding {
    fn from(layer: candle_nn::Embedding) -> Self {
        Self::new(layer.embeddings().clone(), layer.hidden_size())
    }
}

/// What [`candle_nn::embedding()`] makes, on this crate's op.
pub fn embedding(num_embeddings: usize, embedding_dim: usize, builder: VarBuilder) -> Result<Embedding> {
    EmbeddingOptions::new(num_embeddings, embedding_dim).build_from(builder)
}

/// The forward pass of an [`Embedding`] with this weight.
pub fn embedding_of(ids: &Tensor, weight: &Tensor, options: EmbeddingFuncOptions) -> Result<Tensor> {
    let EmbeddingFuncOptions { padding_idx, max_norm, norm_type, scale_grad_by_freq, .. } =
        options.checked("embedding")?;
    let is_training = weight.track_op();
    Lookup { padding_idx, max_norm, norm_type, scale_grad_by_freq, ignored_id: None, is_training }
        .apply(ids, &weight.into())
}

impl Module for Embedding {
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        self.forward_ignoring(ids, None)
    }
}

impl Layer for Embedding {
    stored_mode!();

    fn visit<'a>(&'a self, visitor: Visitor<'_, 'a>) {
        self.weight.visit_base(visitor);
        if let Some(adapter) = self.weight.active_adapter() {
            adapter.visit(visitor);
        }
    }

    fn visit_mut(&mut self, visitor: VisitorMut) -> Result<()> {
        self.weight.visit_base_mut(visitor)?;
        self.weight.active_adapter_mut().map_or(Ok(()), |adapter| adapter.visit_mut(visitor))
    }

    fn unshare_hidden(&mut self) -> Result<()> {
        self.weight.unshare_merged()
    }

    fn own_settings(&self) -> String {
        self.options.describe() + &format_note(self.stored_weight())
    }

    fn reset_own(&mut self, generator: &mut Generator) -> Result<()> {
        standard_normal().fill(float_weight(self.stored_weight())?, generator)?;
        self.clear_padding(generator)?;
        self.weight.active_adapter_mut().map_or(Ok(()), |adapter| adapter.reset_own(generator))
    }

    fn reset_after_children(&mut self, _: &mut Generator) -> Result<()> {
        self.weight.active_adapter().map_or(Ok(()), |adapter| adapter.reset_magnitude(self.stored_weight()))
    }
}

display_as_layer!(Embedding);

impl Outline for EmbeddingOptions {
    fn stored_elements(&self) -> usize {
        self.num_embeddings.saturating_mul(self.embedding_dim)
    }

    fn ranks(&self) -> RangeInclusive<usize> {
        0..=usize::MAX
    }

    fn output_dims(&self, mut dims: Dims) -> Fitted<Dims> {
        dims.push(Some(self.embedding_dim));
        Ok(dims)
    }
}
