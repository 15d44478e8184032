//! One block of the decoder.

use candle_core::{Module, Result, Tensor};
use candle_layers::functional::add;
use candle_layers::nn::kv_cache::KvCache;
use candle_layers::{Activation, Linear, impl_layer};

use super::attention::{Attention, Context};
use super::parts::{Builder, Norm};

#[derive(Clone)]
struct Mlp {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
    act_fn: Activation,
}

impl_layer!(Mlp { gate_proj, up_proj, down_proj, act_fn });

impl Mlp {
    fn new(builder: &Builder) -> Result<Self> {
        let config = builder.config;
        let linear = |inputs, outputs| builder.linear(inputs, outputs, config.has_mlp_bias);
        Ok(Self {
            gate_proj: linear(config.hidden_size, config.intermediate_size)?,
            up_proj: linear(config.hidden_size, config.intermediate_size)?,
            down_proj: linear(config.intermediate_size, config.hidden_size)?,
            act_fn: builder.activation()?,
        })
    }
}

impl Module for Mlp {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.down_proj.forward(&self.act_fn.gated(&self.gate_proj.forward(x)?, &self.up_proj.forward(x)?)?)
    }
}

#[derive(Clone)]
pub struct Block {
    self_attn: Attention,
    mlp: Mlp,
    input_layernorm: Norm,
    post_attention_layernorm: Norm,
    pre_feedforward_layernorm: Option<Norm>,
    post_feedforward_layernorm: Option<Norm>,
}

impl_layer!(Block {
    self_attn,
    mlp,
    input_layernorm,
    post_attention_layernorm,
    pre_feedforward_layernorm,
    post_feedforward_layernorm,
});

impl Block {
    pub fn new(builder: &Builder, window: Option<usize>) -> Result<Self> {
        let norm = || builder.norm(builder.config.hidden_size);
        let extra_norm = || builder.config.has_post_norms.then(norm).transpose();
        Ok(Self {
            self_attn: Attention::new(builder, window)?,
            mlp: Mlp::new(builder)?,
            input_layernorm: norm()?,
            post_attention_layernorm: norm()?,
            pre_feedforward_layernorm: extra_norm()?,
            post_feedforward_layernorm: extra_norm()?,
        })
    }

    pub fn forward(&self, x: &Tensor, context: &Context, cache: Option<&mut KvCache>) -> Result<Tensor> {
        // `post_attention_layernorm` is on attention's output in Gemma, and on the MLP's input in the others.
        let (after_attention, before_mlp) = match &self.pre_feedforward_layernorm {
            Some(before_mlp) => (Some(&self.post_attention_layernorm), before_mlp),
            None => (None, &self.post_attention_layernorm),
        };
        let attended = self.self_attn.forward(&self.input_layernorm.forward(x)?, context, cache)?;
        let x = add(x, &after_attention.forward(&attended)?)?;
        let update = self.mlp.forward(&before_mlp.forward(&x)?)?;
        add(&x, &self.post_feedforward_layernorm.as_ref().forward(&update)?)
    }
}
