//! The decoder with its head: a loss for training, and logits for generation.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Module, Result, Tensor, bail};
use candle_layers::functional::{index_select, mul, narrow, reshape};
use candle_layers::loss::{CrossEntropyOptions, Reduction, head_cross_entropy_with};
use candle_layers::nn::kv_cache::KvCache;
use candle_layers::{Embedding, Layer, Linear, autograd, impl_layer};

use super::attention::Context;
use super::block::Block;
use super::config::Config;
use super::parts::{Builder, Norm};
use crate::seeds;

/// A cache grows by this many positions at a time.
const CACHE_STEP: usize = 256;

/// Sequences that are padded on the right, where causal attention needs no mask to hide it.
pub struct Batch {
    /// Of shape `(sequences, length)`.
    pub inputs: Tensor,
    /// The places in the flattened inputs whose next token counts.
    pub places: Tensor,
    /// Those next tokens.
    pub targets: Tensor,
}

/// How a pass runs. The default is for evaluation.
#[derive(Clone, Copy, Default)]
pub struct PassOptions {
    /// Whether each block keeps only its input, and runs again in the backward pass.
    pub recompute: bool,
    /// With none, attention drops nothing.
    pub dropout_seed: Option<u64>,
}

/// Each block's keys and values for the tokens so far.
pub struct Cache(Vec<KvCache>);

#[derive(Clone)]
struct Decoder {
    embed_tokens: Embedding,
    layers: Vec<Block>,
    norm: Norm,
}

impl_layer!(Decoder { embed_tokens, layers, norm });

#[derive(Clone)]
pub struct LanguageModel {
    model: Decoder,
    lm_head: Linear,
    config: Arc<Config>,
}

impl_layer!(LanguageModel { model, lm_head });

impl LanguageModel {
    /// A model to load a checkpoint into.
    pub fn new(config: &Arc<Config>, dtype: DType, device: &Device) -> Result<Self> {
        let builder = Builder { config, dtype, device };
        let model = Decoder {
            embed_tokens: builder.embedding()?,
            layers: config.windows.iter().map(|&window| Block::new(&builder, window)).collect::<Result<_>>()?,
            norm: builder.norm(config.hidden_size)?,
        };
        let lm_head = if config.ties_head {
            Linear::tied_to(&model.embed_tokens)
        } else {
            builder.linear(config.hidden_size, config.vocab_size, false)?
        };
        Ok(Self { model, lm_head, config: config.clone() })
    }

    pub fn dtype(&self) -> DType {
        self.model.norm.weight().dtype()
    }

    pub fn device(&self) -> &Device {
        self.model.norm.weight().device()
    }

    /// It may differ from the config, since an adapter's `modules_to_save` unties the head.
    pub fn ties_head(&self) -> bool {
        !self.named_parameters().iter().any(|(name, _)| name == "lm_head.weight")
    }

    pub fn check_can_merge(&self) -> Result<()> {
        if self.ties_head() && (has_adapter(&self.lm_head) || has_adapter(&self.model.embed_tokens)) {
            bail!("lm_head is tied to the embedding, so an adapter on either can't be merged")
        }
        Ok(())
    }

    /// The head's input, with a row for each of the batch's targets. The other places skip the head.
    pub fn states(&self, batch: &Batch, options: PassOptions) -> Result<Tensor> {
        let mut x = self.embed(&batch.inputs)?;
        let contexts = self.contexts(0..batch.inputs.dim(1)?, options.dropout_seed)?;
        for (block, context) in self.model.layers.iter().zip(contexts) {
            x = if options.recompute {
                let block = block.clone();
                autograd::recompute([&x], move |[x]| block.forward(x, &context, None))?
            } else {
                block.forward(&x, &context, None)?
            };
        }
        let rows = reshape(&x, ((), self.config.hidden_size))?;
        self.model.norm.forward(&index_select(&rows, &batch.places, 0)?)
    }

    pub fn logits(&self, states: &Tensor) -> Result<Tensor> {
        self.lm_head.forward(states)
    }

    /// The cross-entropy, summed over the targets.
    pub fn loss(&self, states: &Tensor, targets: &Tensor) -> Result<Tensor> {
        head_cross_entropy_with(
            states,
            &self.lm_head,
            targets,
            CrossEntropyOptions::default().reduction(Reduction::Sum),
        )
    }

    pub fn empty_cache(&self) -> Cache {
        Cache(self.model.layers.iter().map(|_| KvCache::new(2, CACHE_STEP)).collect())
    }

    /// Adds `tokens` to the cache, and gives the logits of the one that follows them.
    pub fn next_logits(&self, tokens: &[u32], Cache(caches): &mut Cache) -> Result<Tensor> {
        let seen = caches.first().map_or(0, KvCache::current_seq_len);
        let mut x = self.embed(&Tensor::from_slice(tokens, (1, tokens.len()), self.device())?)?;
        let contexts = self.contexts(seen..seen + tokens.len(), None)?;
        for ((block, context), cache) in self.model.layers.iter().zip(&contexts).zip(caches) {
            x = block.forward(&x, context, Some(cache))?;
        }
        let last = narrow(&x, 1, tokens.len() - 1, 1)?;
        reshape(&self.logits(&self.model.norm.forward(&last)?)?, self.config.vocab_size)
    }

    fn embed(&self, tokens: &Tensor) -> Result<Tensor> {
        let x = self.model.embed_tokens.forward(tokens)?;
        let Some(scale) = self.config.embedding_scale else { return Ok(x) };
        // `transformers` rounds the scale to the model's dtype.
        let scale = Tensor::new(scale, &Device::Cpu)?.to_dtype(x.dtype())?.to_dtype(DType::F64)?;
        mul(&x, scale.to_scalar::<f64>()?)
    }

    /// One for each block.
    fn contexts(&self, positions: Range<usize>, dropout_seed: Option<u64>) -> Result<Vec<Context>> {
        let global = self.config.global_rope.at(positions.clone(), self.dtype(), self.device())?;
        let has_windows = self.config.windows.iter().any(Option::is_some);
        let local =
            has_windows.then(|| self.config.local_rope.at(positions, self.dtype(), self.device())).transpose()?;
        let context = |(window, index): (&Option<usize>, u64)| Context {
            rotation: local.as_ref().filter(|_| window.is_some()).unwrap_or(&global).clone(),
            dropout_seed: dropout_seed.map(|seed| seeds::derive(seed, [index])),
        };
        Ok(self.config.windows.iter().zip(0..).map(context).collect())
    }
}

/// Whether there is a LoRA adapter in the layer.
pub fn has_adapter(layer: &dyn Layer) -> bool {
    layer.named_parameters().iter().any(|(name, _)| name.contains("lora_"))
}
