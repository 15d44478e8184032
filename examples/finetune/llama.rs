//! A Llama-style decoder, with the names that `transformers` gives its weights.

use candle_core::{D, Device, Module, Result, Tensor, bail};
use candle_layers::functional::{add, cat, narrow, reshape, transpose};
use candle_layers::loss::{cross_entropy, linear_cross_entropy};
use candle_layers::{
    Activation, AttentionOptions, CausalAlignment, Embedding, Layer, Linear, RMSNorm, RotaryEmbedding,
};
use candle_layers::{RotaryEmbeddingOptions, autograd, embedding, impl_layer, rms_norm, scaled_dot_product_attention};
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
    num_key_value_heads: usize,
    hidden_act: Activation,
    rms_norm_eps: f64,
    rope_theta: Option<f64>,
    rope_scaling: Option<serde_json::Value>,
    /// Where `transformers` 5 keeps the last two.
    rope_parameters: Option<RopeParameters>,
    tie_word_embeddings: bool,
}

#[derive(Deserialize)]
struct RopeParameters {
    rope_theta: f64,
    rope_type: String,
}

impl Config {
    fn rotary_base(&self) -> Result<f64> {
        match (&self.rope_parameters, self.rope_theta, &self.rope_scaling) {
            (Some(parameters), _, None) if parameters.rope_type == "default" => Ok(parameters.rope_theta),
            (None, Some(base), None) => Ok(base),
            _ => bail!("this example needs a rope_theta, and runs only unscaled rotary embeddings"),
        }
    }
}

fn linear(inputs: usize, outputs: usize, builder: VarBuilder) -> Result<Linear> {
    candle_nn::linear_no_bias(inputs, outputs, builder).map(Into::into)
}

/// One block's keys and values for the tokens that it has seen.
#[derive(Clone, Default)]
pub struct Cache(Option<(Tensor, Tensor)>);

impl Cache {
    fn length(&self) -> Result<usize> {
        self.0.as_ref().map_or(Ok(0), |(keys, _)| keys.dim(2))
    }

    /// Adds those of new tokens, and gives them all.
    fn extend(&mut self, keys: Tensor, values: Tensor) -> Result<&(Tensor, Tensor)> {
        let all = match self.0.take() {
            Some((old_keys, old_values)) => (cat(&[old_keys, keys], 2)?, cat(&[old_values, values], 2)?),
            None => (keys, values),
        };
        Ok(self.0.insert(all))
    }
}

#[derive(Clone)]
struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    rotary: RotaryEmbedding,
    head_size: usize,
}

impl_layer!(Attention { q_proj, k_proj, v_proj, o_proj, rotary });

impl Attention {
    fn new(config: &Config, builder: VarBuilder) -> Result<Self> {
        let width = config.hidden_size;
        let head_size = width / config.num_attention_heads;
        let shared_width = config.num_key_value_heads * head_size;
        Ok(Self {
            q_proj: linear(width, width, builder.pp("q_proj"))?,
            k_proj: linear(width, shared_width, builder.pp("k_proj"))?,
            v_proj: linear(width, shared_width, builder.pp("v_proj"))?,
            o_proj: linear(width, width, builder.pp("o_proj"))?,
            rotary: RotaryEmbedding::new(RotaryEmbeddingOptions::new(head_size).base(config.rotary_base()?))?,
            head_size,
        })
    }

    fn forward(&self, x: &Tensor, cache: &mut Cache) -> Result<Tensor> {
        let (batch, length, _) = x.dims3()?;
        let heads = |projection: &Linear| {
            let split = reshape(&projection.forward(x)?, (batch, length, (), self.head_size))?;
            transpose(&split, 1, 2)
        };
        let position = cache.length()?;
        let queries = self.rotary.forward_at(&heads(&self.q_proj)?, position)?;
        let keys = self.rotary.forward_at(&heads(&self.k_proj)?, position)?;
        let (keys, values) = cache.extend(keys, heads(&self.v_proj)?)?;

        let options =
            AttentionOptions::default().is_causal(true).alignment(CausalAlignment::BottomRight).enable_gqa(true);
        let mixed = scaled_dot_product_attention(&queries, keys, values, None, options)?;
        self.o_proj.forward(&reshape(&transpose(&mixed, 1, 2)?, x.shape())?)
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
        let width = config.hidden_size;
        let inner = config.intermediate_size;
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

    fn forward(&self, x: &Tensor, cache: &mut Cache) -> Result<Tensor> {
        let x = add(x, &self.self_attn.forward(&self.input_layernorm.forward(x)?, cache)?)?;
        add(&x, &self.mlp.forward(&self.post_attention_layernorm.forward(&x)?)?)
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
}

impl_layer!(Llama { model, lm_head });

impl Llama {
    pub fn new(config: &Config, builder: VarBuilder) -> Result<Self> {
        if config.num_attention_heads == 0 {
            bail!("num_attention_heads must be at least 1")
        }
        let inner = builder.pp("model");
        let blocks = (0..config.num_hidden_layers).map(|index| Block::new(config, inner.pp("layers").pp(index)));
        let model = Decoder {
            embed_tokens: embedding(config.vocab_size, config.hidden_size, inner.pp("embed_tokens"))?,
            layers: blocks.collect::<Result<_>>()?,
            norm: rms_norm(config.hidden_size, config.rms_norm_eps, inner.pp("norm"))?,
        };
        let lm_head = if config.tie_word_embeddings {
            Linear::new(model.embed_tokens.weight().clone(), None)
        } else {
            linear(config.hidden_size, config.vocab_size, builder.pp("lm_head"))?
        };
        Ok(Self { model, lm_head })
    }

    pub fn has_own_head(&self) -> bool {
        self.named_parameters().iter().any(|(name, _)| name == "lm_head.weight")
    }

    pub fn has_adapter_on_tied_head(&self) -> bool {
        !self.lm_head.children().is_empty() && !self.has_own_head()
    }

    /// The mean loss of predicting each of `tokens`, of shape `(batch, length + 1)`, from those before it. With
    /// `recompute`, each block keeps only its input, and runs again in the backward pass.
    pub fn loss(&self, tokens: &Tensor, recompute: bool) -> Result<Tensor> {
        let length = tokens.dim(1)? - 1;
        let mut x = self.model.embed_tokens.forward(&tokens.narrow(1, 0, length)?)?;
        for block in &self.model.layers {
            let block = block.clone();
            let forward = move |[x]: [&Tensor; 1]| block.forward(x, &mut Cache::default());
            x = if recompute { autograd::recompute([&x], forward)? } else { forward([&x])? };
        }
        let x = self.model.norm.forward(&x)?;
        let targets = tokens.narrow(1, 1, length)?;
        // The fused loss reads only the head's weight, and would pass an adapter by.
        if self.lm_head.children().is_empty() {
            return linear_cross_entropy(&x, self.lm_head.weight(), &targets);
        }
        cross_entropy(&reshape(&self.lm_head.forward(&x)?, (targets.elem_count(), ()))?, &targets.flatten_all()?)
    }

    /// `prompt`, followed `count` times by the likeliest next token.
    pub fn generate(&self, prompt: &[u32], count: usize) -> Result<Vec<u32>> {
        let mut caches = vec![Cache::default(); self.model.layers.len()];
        let mut tokens = prompt.to_vec();
        let mut seen = 0;
        for _ in 0..count {
            let unseen = Tensor::new(&tokens[seen..], &Device::Cpu)?.unsqueeze(0)?;
            let logits = autograd::no_grad(|| self.next_logits(&unseen, &mut caches))?;
            seen = tokens.len();
            tokens.push(logits.flatten_all()?.argmax(D::Minus1)?.to_scalar()?);
        }
        Ok(tokens)
    }

    fn next_logits(&self, tokens: &Tensor, caches: &mut [Cache]) -> Result<Tensor> {
        let mut x = self.model.embed_tokens.forward(tokens)?;
        for (block, cache) in self.model.layers.iter().zip(caches) {
            x = block.forward(&x, cache)?;
        }
        let last = narrow(&x, 1, tokens.dim(1)? - 1, 1)?;
        self.lm_head.forward(&self.model.norm.forward(&last)?)
    }
}
