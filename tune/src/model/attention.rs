//! Causal self-attention with grouped queries.

use candle_core::{Module, Result, Tensor};
use candle_layers::functional::{reshape, transpose};
use candle_layers::nn::kv_cache::KvCache;
use candle_layers::{AttentionOptions, CausalAlignment, Linear, impl_layer, scaled_dot_product_attention};

use super::parts::{Builder, Norm};
use super::rope::Rotation;

/// What a block needs to know of the present pass.
#[derive(Clone)]
pub struct Context {
    pub rotation: Rotation,
    /// With none, attention drops nothing.
    pub dropout_seed: Option<u64>,
}

#[derive(Clone)]
pub struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    q_norm: Option<Norm>,
    k_norm: Option<Norm>,
    head_dim: usize,
    dropout: f64,
    options: AttentionOptions,
}

impl_layer!(Attention { q_proj, k_proj, v_proj, o_proj, q_norm, k_norm });

impl Attention {
    pub fn new(builder: &Builder, window: Option<usize>) -> Result<Self> {
        let config = builder.config;
        let projection = |size| builder.linear(config.hidden_size, size, config.has_qkv_bias);
        let norm = || config.has_qk_norm.then(|| builder.norm(config.head_dim)).transpose();
        let mut options = AttentionOptions::default()
            .is_causal(true)
            .alignment(CausalAlignment::BottomRight)
            .enable_gqa(true)
            .scale(config.attention_scale);
        options.sliding_window = window;
        Ok(Self {
            q_proj: projection(config.query_size())?,
            k_proj: projection(config.key_size())?,
            v_proj: projection(config.key_size())?,
            o_proj: builder.linear(config.query_size(), config.hidden_size, config.has_output_bias)?,
            q_norm: norm()?,
            k_norm: norm()?,
            head_dim: config.head_dim,
            dropout: config.attention_dropout,
            options,
        })
    }

    pub fn forward(&self, x: &Tensor, context: &Context, cache: Option<&mut KvCache>) -> Result<Tensor> {
        let (batch, length, _) = x.dims3()?;
        let heads = |projection: &Linear, norm: Option<&Norm>| {
            let split = reshape(&projection.forward(x)?, (batch, length, (), self.head_dim))?;
            transpose(&norm.forward(&split)?, 1, 2)
        };
        let queries = context.rotation.apply(&heads(&self.q_proj, self.q_norm.as_ref())?)?;
        let keys = context.rotation.apply(&heads(&self.k_proj, self.k_norm.as_ref())?)?;
        let values = heads(&self.v_proj, None)?;
        let (keys, values) = match cache {
            Some(cache) => cache.append(&keys, &values)?,
            None => (keys, values),
        };
        let options = context.dropout_seed.map_or(self.options, |seed| self.options.dropout_p(self.dropout).seed(seed));
        let mixed = scaled_dot_product_attention(&queries, &keys, &values, None, options)?;
        self.o_proj.forward(&reshape(&transpose(&mixed, 1, 2)?, (batch, length, ()))?)
    }
}
