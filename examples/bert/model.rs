//! BERT, with the names that `transformers` gives its weights.

use candle_core::{Module, Result, Tensor, bail};
use candle_layers::functional::{add, narrow, reshape, transpose};
use candle_layers::{Activation, AttentionOptions, Dropout, DropoutOptions, Embedding, EmbeddingOptions, LayerNorm};
use candle_layers::{Linear, Tanh, embedding, impl_layer, layer_norm, scaled_dot_product_attention};
use candle_nn::VarBuilder;
use serde::Deserialize;

/// The part of `config.json` that the model needs.
#[derive(Deserialize)]
pub struct Config {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    hidden_act: Activation,
    layer_norm_eps: f64,
    type_vocab_size: usize,
    pad_token_id: Option<i64>,
    position_embedding_type: Option<String>,
    classifier_dropout: Option<f64>,
    hidden_dropout_prob: f64,
    attention_probs_dropout_prob: f64,
    pub max_position_embeddings: usize,
    pub initializer_range: f64,
}

impl Config {
    pub fn set_dropout(&mut self, chance: f64) {
        self.hidden_dropout_prob = chance;
        self.attention_probs_dropout_prob = chance;
        self.classifier_dropout = None;
    }
}

/// Sentences, padded to one length. Each tensor is `(batch, length)`.
pub struct Batch {
    pub ids: Tensor,
    /// In u8: 1 for a token, and 0 for padding.
    pub mask: Tensor,
}

fn linear(inputs: usize, outputs: usize, builder: VarBuilder) -> Result<Linear> {
    let weight = builder.get_with_hints((outputs, inputs), "weight", candle_nn::init::DEFAULT_KAIMING_NORMAL)?;
    // With no hint, a new tensor is zeros.
    Ok(Linear::new(weight, Some(builder.get(outputs, "bias")?)))
}

fn dropout(p: f64) -> Result<Dropout> {
    Dropout::new(DropoutOptions::default().p(p))
}

#[derive(Clone)]
struct Embeddings {
    words: Embedding,
    positions: Embedding,
    token_types: Embedding,
    norm: LayerNorm,
    dropout: Dropout,
}

impl_layer!(Embeddings {
    words as "word_embeddings",
    positions as "position_embeddings",
    token_types as "token_type_embeddings",
    norm as "LayerNorm",
    dropout,
});

impl Embeddings {
    fn new(config: &Config, builder: VarBuilder) -> Result<Self> {
        let width = config.hidden_size;
        let mut words = EmbeddingOptions::new(config.vocab_size, width);
        words.padding_idx = config.pad_token_id;
        Ok(Self {
            words: words.build_from(builder.pp("word_embeddings"))?,
            positions: embedding(config.max_position_embeddings, width, builder.pp("position_embeddings"))?,
            token_types: embedding(config.type_vocab_size, width, builder.pp("token_type_embeddings"))?,
            norm: layer_norm(width, config.layer_norm_eps, builder.pp("LayerNorm"))?,
            dropout: dropout(config.hidden_dropout_prob)?,
        })
    }

    /// Each row of `ids` is one sentence, so all its tokens are of the first type.
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let positions = narrow(self.positions.weight(), 0, 0, ids.dim(1)?)?;
        let first_type = narrow(self.token_types.weight(), 0, 0, 1)?;
        let sum = add(&self.words.forward(ids)?, &add(&positions, &first_type)?)?;
        self.dropout.forward(&self.norm.forward(&sum)?)
    }
}

#[derive(Clone)]
struct SelfAttention {
    query: Linear,
    key: Linear,
    value: Linear,
    heads: usize,
    dropout_p: f64,
    training: bool,
}

impl_layer!(SelfAttention { query, key, value }, training: training);

impl SelfAttention {
    fn new(config: &Config, builder: VarBuilder) -> Result<Self> {
        let projection = |name| linear(config.hidden_size, config.hidden_size, builder.pp(name));
        Ok(Self {
            query: projection("query")?,
            key: projection("key")?,
            value: projection("value")?,
            heads: config.num_attention_heads,
            dropout_p: config.attention_probs_dropout_prob,
            training: true,
        })
    }

    fn forward(&self, x: &Tensor, mask: &Tensor, seed: u64) -> Result<Tensor> {
        let (batch, length, _) = x.dims3()?;
        let heads =
            |projection: &Linear| transpose(&reshape(&projection.forward(x)?, (batch, length, self.heads, ()))?, 1, 2);
        let options =
            AttentionOptions::default().dropout_p(if self.training { self.dropout_p } else { 0.0 }).seed(seed);
        let mask = mask.reshape((batch, 1, 1, length))?;
        let mixed = scaled_dot_product_attention(
            &heads(&self.query)?,
            &heads(&self.key)?,
            &heads(&self.value)?,
            Some(&mask),
            options,
        )?;
        reshape(&transpose(&mixed, 1, 2)?, x.shape())
    }
}

/// The end of both halves of a block: a projection, added to the half's input and normalised.
#[derive(Clone)]
struct Output {
    dense: Linear,
    norm: LayerNorm,
    dropout: Dropout,
}

impl_layer!(Output { dense, norm as "LayerNorm", dropout });

impl Output {
    fn new(inputs: usize, config: &Config, builder: VarBuilder) -> Result<Self> {
        Ok(Self {
            dense: linear(inputs, config.hidden_size, builder.pp("dense"))?,
            norm: layer_norm(config.hidden_size, config.layer_norm_eps, builder.pp("LayerNorm"))?,
            dropout: dropout(config.hidden_dropout_prob)?,
        })
    }

    fn forward(&self, x: &Tensor, residual: &Tensor) -> Result<Tensor> {
        self.norm.forward(&add(&self.dropout.forward(&self.dense.forward(x)?)?, residual)?)
    }
}

#[derive(Clone)]
struct Attention {
    mixer: SelfAttention,
    output: Output,
}

impl_layer!(Attention { mixer as "self", output });

/// A projection and its activation.
#[derive(Clone)]
struct Dense {
    dense: Linear,
    activation: Activation,
}

impl_layer!(Dense { dense, activation });

impl Dense {
    fn new(inputs: usize, outputs: usize, activation: Activation, builder: VarBuilder) -> Result<Self> {
        Ok(Self { dense: linear(inputs, outputs, builder.pp("dense"))?, activation })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.activation.forward(&self.dense.forward(x)?)
    }
}

#[derive(Clone)]
struct Block {
    attention: Attention,
    intermediate: Dense,
    output: Output,
}

impl_layer!(Block { attention, intermediate, output });

impl Block {
    fn new(config: &Config, builder: VarBuilder) -> Result<Self> {
        let width = config.hidden_size;
        let inner = config.intermediate_size;
        Ok(Self {
            attention: Attention {
                mixer: SelfAttention::new(config, builder.pp("attention.self"))?,
                output: Output::new(width, config, builder.pp("attention.output"))?,
            },
            intermediate: Dense::new(width, inner, config.hidden_act.clone(), builder.pp("intermediate"))?,
            output: Output::new(inner, config, builder.pp("output"))?,
        })
    }

    fn forward(&self, x: &Tensor, mask: &Tensor, seed: u64) -> Result<Tensor> {
        let x = self.attention.output.forward(&self.attention.mixer.forward(x, mask, seed)?, x)?;
        self.output.forward(&self.intermediate.forward(&x)?, &x)
    }
}

#[derive(Clone)]
pub struct Bert {
    embeddings: Embeddings,
    blocks: Vec<Block>,
    pooler: Option<Dense>,
}

impl_layer!(Bert { embeddings, blocks as "encoder.layer", pooler });

impl Bert {
    /// One with no pooler.
    pub fn new(config: &Config, builder: VarBuilder) -> Result<Self> {
        if config.position_embedding_type.as_ref().is_some_and(|kind| kind != "absolute") {
            bail!("this example runs only BERT models with absolute positions")
        }
        if config.num_attention_heads == 0 {
            bail!("num_attention_heads must be at least 1")
        }
        let blocks =
            (0..config.num_hidden_layers).map(|index| Block::new(config, builder.pp("encoder.layer").pp(index)));
        Ok(Self {
            embeddings: Embeddings::new(config, builder.pp("embeddings"))?,
            blocks: blocks.collect::<Result<_>>()?,
            pooler: None,
        })
    }

    /// A vector for each token. In training, each call needs another `step`, from which attention draws its dropout.
    fn forward(&self, batch: &Batch, step: u64) -> Result<Tensor> {
        let mut x = self.embeddings.forward(&batch.ids)?;
        for (index, block) in (0..).zip(&self.blocks) {
            x = block.forward(&x, &batch.mask, step.wrapping_mul(self.blocks.len() as u64).wrapping_add(index))?;
        }
        Ok(x)
    }

    /// A vector of length 1 for each sentence: the mean of its tokens', as sentence-transformers pools them.
    pub fn embed(&self, batch: &Batch) -> Result<Tensor> {
        let tokens = self.forward(batch, 0)?;
        let sums = tokens.broadcast_mul(&batch.mask.to_dtype(tokens.dtype())?.unsqueeze(2)?)?.sum(1)?;
        sums.broadcast_div(&sums.sqr()?.sum_keepdim(1)?.sqrt()?)
    }
}

/// `BertForSequenceClassification`.
#[derive(Clone)]
pub struct Classifier {
    bert: Bert,
    dropout: Dropout,
    classifier: Linear,
}

impl_layer!(Classifier { bert, dropout, classifier });

impl Classifier {
    pub fn new(config: &Config, classes: usize, builder: VarBuilder) -> Result<Self> {
        let width = config.hidden_size;
        let pooler = Dense::new(width, width, Tanh::default().into(), builder.pp("bert.pooler"))?;
        Ok(Self {
            bert: Bert { pooler: Some(pooler), ..Bert::new(config, builder.pp("bert"))? },
            dropout: dropout(config.classifier_dropout.unwrap_or(config.hidden_dropout_prob))?,
            classifier: linear(width, classes, builder.pp("classifier"))?,
        })
    }

    pub fn head(&self) -> &Linear {
        &self.classifier
    }

    /// The logits of each sentence, from its first token.
    pub fn forward(&self, batch: &Batch, step: u64) -> Result<Tensor> {
        let first = narrow(&self.bert.forward(batch, step)?, 1, 0, 1)?;
        let first = reshape(&first, (batch.ids.dim(0)?, ()))?;
        let pooled = self.bert.pooler.as_ref().expect("`new` gave it one").forward(&first)?;
        self.classifier.forward(&self.dropout.forward(&pooled)?)
    }
}
