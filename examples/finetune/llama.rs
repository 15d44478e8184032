//! A Llama-style decoder, with the names that `transformers` gives its weights.

use candle_core::{D, Device, Module, Result, Tensor, bail};
use candle_layers::{Activation, Linear, RMSNorm, SoftmaxOptions, impl_layer, rms_norm, softmax};
use candle_nn::{Embedding, VarBuilder};
use serde::Deserialize;

/// The part of `config.json` that the model needs.
#[derive(Clone, Deserialize)]
pub struct Config {
    model_type: String,
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    hidden_act: Activation,
    rms_norm_eps: f64,
    rope_theta: f64,
    rope_scaling: Option<serde_json::Value>,
    tie_word_embeddings: bool,
}

impl Config {
    fn head_size(&self) -> usize {
        self.hidden_size / self.num_attention_heads
    }
}

fn linear(inputs: usize, outputs: usize, builder: VarBuilder) -> Result<Linear> {
    candle_nn::linear_no_bias(inputs, outputs, builder).map(Into::into)
}

/// What attention needs to know of the positions in a sequence.
struct Positions {
    cos: Tensor,
    sin: Tensor,
    /// `-inf` where a token would see a later one.
    mask: Tensor,
}

impl Positions {
    fn new(length: usize, config: &Config, device: &Device) -> Result<Self> {
        let half = config.head_size() / 2;
        let angle =
            |index: usize| (index / half) as f64 * config.rope_theta.powf(-((index % half) as f64) / half as f64);
        let table = |f: fn(f64) -> f64| {
            Tensor::from_iter((0..length * half).map(|i| f(angle(i)) as f32), device)?.reshape((length, half))
        };
        let mask =
            (0..length * length).map(|index| if index % length > index / length { f32::NEG_INFINITY } else { 0.0 });
        Ok(Self {
            cos: table(f64::cos)?,
            sin: table(f64::sin)?,
            mask: Tensor::from_iter(mask, device)?.reshape((length, length))?,
        })
    }

    /// candle-nn's faster `rope` has no gradient.
    fn rotate(&self, heads: &Tensor) -> Result<Tensor> {
        candle_nn::rotary_emb::rope_slow(heads, &self.cos, &self.sin)
    }
}

#[derive(Clone)]
struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    head_size: usize,
}

impl_layer!(Attention { q_proj, k_proj, v_proj, o_proj });

impl Attention {
    fn new(config: &Config, builder: VarBuilder) -> Result<Self> {
        let (width, shared) = (config.hidden_size, config.num_key_value_heads * config.head_size());
        Ok(Self {
            q_proj: linear(width, width, builder.pp("q_proj"))?,
            k_proj: linear(width, shared, builder.pp("k_proj"))?,
            v_proj: linear(width, shared, builder.pp("v_proj"))?,
            o_proj: linear(width, width, builder.pp("o_proj"))?,
            head_size: config.head_size(),
        })
    }

    fn forward(&self, x: &Tensor, positions: &Positions) -> Result<Tensor> {
        let (batch, length, width) = x.dims3()?;
        let heads = |projection: &Linear| {
            projection.forward(x)?.reshape((batch, length, (), self.head_size))?.transpose(1, 2)?.contiguous()
        };
        let (queries, keys, values) =
            (positions.rotate(&heads(&self.q_proj)?)?, positions.rotate(&heads(&self.k_proj)?)?, heads(&self.v_proj)?);

        // The query heads that share a key head are stacked, so the keys need no copies.
        let stacked = |tensor: Tensor, last: usize| tensor.reshape((batch, keys.dim(1)?, (), last));
        let scores = stacked((queries / (self.head_size as f64).sqrt())?, self.head_size)?.matmul(&keys.t()?)?;
        let masked = scores.reshape((batch, (), length, length))?.broadcast_add(&positions.mask)?;
        let mixed = stacked(softmax(&masked, SoftmaxOptions::default().dim(-1))?, length)?.matmul(&values)?;
        self.o_proj.forward(
            &mixed.reshape((batch, (), length, self.head_size))?.transpose(1, 2)?.reshape((batch, length, width))?,
        )
    }
}

#[derive(Clone)]
struct Mlp {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
    act_fn: Activation,
}

impl_layer!(Mlp { gate_proj, up_proj, down_proj, act_fn });

impl Mlp {
    fn new(config: &Config, builder: VarBuilder) -> Result<Self> {
        let (width, inner) = (config.hidden_size, config.intermediate_size);
        Ok(Self {
            gate_proj: linear(width, inner, builder.pp("gate_proj"))?,
            up_proj: linear(width, inner, builder.pp("up_proj"))?,
            down_proj: linear(inner, width, builder.pp("down_proj"))?,
            act_fn: config.hidden_act.clone(),
        })
    }
}

impl Module for Mlp {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.down_proj.forward(&self.act_fn.gated(&self.gate_proj.forward(x)?, &self.up_proj.forward(x)?)?)
    }
}

#[derive(Clone)]
struct Block {
    self_attn: Attention,
    mlp: Mlp,
    input_layernorm: RMSNorm,
    post_attention_layernorm: RMSNorm,
}

impl_layer!(Block { self_attn, mlp, input_layernorm, post_attention_layernorm });

impl Block {
    fn new(config: &Config, builder: VarBuilder) -> Result<Self> {
        let norm = |name| rms_norm(config.hidden_size, config.rms_norm_eps, builder.pp(name));
        Ok(Self {
            self_attn: Attention::new(config, builder.pp("self_attn"))?,
            mlp: Mlp::new(config, builder.pp("mlp"))?,
            input_layernorm: norm("input_layernorm")?,
            post_attention_layernorm: norm("post_attention_layernorm")?,
        })
    }

    fn forward(&self, x: &Tensor, positions: &Positions) -> Result<Tensor> {
        let x = (x + self.self_attn.forward(&self.input_layernorm.forward(x)?, positions)?)?;
        &x + x.apply(&self.post_attention_layernorm)?.apply(&self.mlp)?
    }
}

#[derive(Clone)]
struct Decoder {
    embed_tokens: Embedding,
    layers: Vec<Block>,
    norm: RMSNorm,
}

impl_layer!(Decoder { embed_tokens, layers, norm });

#[derive(Clone)]
pub struct Llama {
    model: Decoder,
    lm_head: Linear,
    config: Config,
}

impl_layer!(Llama { model, lm_head });

impl Llama {
    pub fn new(config: Config, builder: VarBuilder) -> Result<Self> {
        if config.model_type != "llama" || config.rope_scaling.is_some() || config.num_attention_heads == 0 {
            bail!("this example runs only Llama models with unscaled rotary embeddings")
        }
        let inner = builder.pp("model");
        let model = Decoder {
            embed_tokens: candle_nn::embedding(config.vocab_size, config.hidden_size, inner.pp("embed_tokens"))?,
            layers: (0..config.num_hidden_layers)
                .map(|index| Block::new(&config, inner.pp("layers").pp(index)))
                .collect::<Result<_>>()?,
            norm: rms_norm(config.hidden_size, config.rms_norm_eps, inner.pp("norm"))?,
        };
        let lm_head = if config.tie_word_embeddings {
            Linear::new(model.embed_tokens.embeddings().clone(), None)
        } else {
            linear(config.hidden_size, config.vocab_size, builder.pp("lm_head"))?
        };
        Ok(Self { model, lm_head, config })
    }
}

/// From tokens of shape `(batch, length)` to the logits of each next token.
impl Module for Llama {
    fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        let positions = Positions::new(tokens.dim(D::Minus1)?, &self.config, tokens.device())?;
        let embedded = self.model.embed_tokens.forward(tokens)?;
        let hidden = self.model.layers.iter().try_fold(embedded, |x, block| block.forward(&x, &positions))?;
        hidden.apply(&self.model.norm)?.apply(&self.lm_head)
    }
}
