//! The work that is timed, written as users would. `transformers_peer.py` has PyTorch's.

use anyhow::Result;
use candle_core::{DType, Device, Tensor, Var};
use candle_layers::{AttentionOptions, autograd, scaled_dot_product_attention};
use serde::{Deserialize, Serialize};

use crate::common::turns::{Step, training_step};
use crate::common::{encoder, random};

const CPU: &Device = &Device::Cpu;

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum Work {
    /// A step of AdamW on the encoder.
    Encoder {
        batch: usize,
        length: usize,
        dropout: f64,
    },
    Attention(Attention),
}

/// The forward pass and all gradients, or the forward pass alone if `cached_keys` is given.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Attention {
    /// The query's.
    shape: [usize; 4],
    cached_keys: Option<usize>,
    dtype: Option<String>,
    mask: Option<Mask>,
    #[serde(default)]
    options: AttentionOptions,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Mask {
    /// Hides the last quarter of the keys.
    Padding,
    /// A triangle of booleans.
    Causal,
    /// A tracked matrix for each head.
    Learnt,
}

impl Work {
    pub fn step(self) -> Result<Step> {
        match self {
            Self::Encoder { batch, length, dropout } => encoder_step(batch, length, dropout),
            Self::Attention(attention) => attention.step(),
        }
    }
}

fn encoder_step(batch: usize, length: usize, dropout: f64) -> Result<Step> {
    let batch = encoder::Batch::new(batch, length, 0)?;
    Ok(training_step(encoder::model(dropout)?, move |model| batch.loss(model)))
}

impl Attention {
    fn step(self) -> Result<Step> {
        let Self { shape: [batch, heads, queries, size], cached_keys, options, .. } = self;
        let dtype = self.dtype.as_deref().unwrap_or("f32").parse()?;
        let keys = cached_keys.unwrap_or(queries);
        let variable = |shape: &[usize], seed| anyhow::Ok(Var::from_tensor(&random(shape, dtype, seed)?)?.into_inner());
        let query = variable(&self.shape, 0)?;
        let key = variable(&[batch, heads, keys, size], 1)?;
        let value = variable(key.dims(), 2)?;
        let upstream = random(query.shape(), dtype, 3)?;
        let mask = match self.mask {
            None => None,
            Some(Mask::Padding) => Some(Tensor::from_iter((0..keys).map(|key| u8::from(key < keys * 3 / 4)), CPU)?),
            Some(Mask::Causal) => Some(Tensor::tril2(keys, DType::U8, CPU)?),
            Some(Mask::Learnt) => Some(variable(&[1, heads, queries, keys], 4)?),
        };
        let forward = move || scaled_dot_product_attention(&query, &key, &value, mask.as_ref(), options);
        if cached_keys.is_some() {
            return Ok(Box::new(move || Ok(autograd::no_grad(&forward).map(drop)?)));
        }
        Ok(Box::new(move || {
            let (_output, backward) = candle_layers::testing::isolate_backward(&forward)?;
            Ok(backward(&upstream).map(drop)?)
        }))
    }
}
