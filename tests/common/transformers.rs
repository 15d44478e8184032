//! Cases for attention, embeddings and the layers around them. `tests/pytorch/transformer_cases.py` takes the same
//! steps.

use anyhow::{Result, bail};
use candle_core::{DType, Device, Module, Tensor};
use candle_layers::loss::{CrossEntropyOptions, linear_cross_entropy_with};
use candle_layers::*;
use serde::Deserialize;
use serde_json::{Value, from_value};

use super::bounds::Tolerance;
use super::maker::Maker;
use super::{Layout, place};

/// Options stay JSON until the case runs, because some are meant to be refused.
#[derive(Clone, Debug, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case", deny_unknown_fields)]
pub enum Case {
    Attention {
        inputs: [Vec<usize>; 3],
        mask: Option<Mask>,
        options: Value,
    },
    /// With one input it is self-attention, and with two the key is the value. `averaged` asks for the weights.
    Multihead {
        inputs: Vec<Vec<usize>>,
        masks: Masks,
        averaged: Option<bool>,
        options: Value,
    },
    Encoder {
        input: Vec<usize>,
        masks: Masks,
        options: Value,
    },
    Decoder {
        inputs: [Vec<usize>; 2],
        masks: [Masks; 2],
        options: Value,
    },
    /// The masks are those of the source, the target and the memory.
    Transformer {
        inputs: [Vec<usize>; 2],
        masks: [Masks; 3],
        options: Value,
    },
    Rotary {
        input: Vec<usize>,
        offset: usize,
        options: Value,
    },
    Embedding {
        ids: Vec<usize>,
        options: Value,
    },
    Head {
        input: Vec<usize>,
        classes: usize,
        bias: bool,
        options: Value,
    },
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mask {
    Boolean(Vec<usize>),
    /// With some `-inf`.
    Added(Vec<usize>),
    Learnt(Vec<usize>),
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Masks {
    attn_mask: Option<Mask>,
    key_padding_mask: Option<Mask>,
    is_causal: bool,
}

pub fn cases() -> Vec<Case> {
    serde_json::from_str(include_str!("../data/transformers.json")).unwrap()
}

impl Maker<'_> {
    /// About a quarter of the keys are hidden. `hidden` is the u8 that says so.
    fn mask(&mut self, mask: &Option<Mask>, hidden: u8) -> Result<Option<Tensor>> {
        let made = match mask {
            None => return Ok(None),
            Some(Mask::Learnt(shape)) => return self.input(shape).map(Some),
            Some(Mask::Boolean(shape)) => {
                let drawn = self.next(shape);
                (if hidden == 1 { drawn.lt(-1.0)? } else { drawn.ge(-1.0)? }).to_device(self.device)?
            }
            Some(Mask::Added(shape)) => {
                let drawn = self.next(shape);
                let hiding = Tensor::full(f64::NEG_INFINITY, &shape[..], &Device::Cpu)?;
                place(&drawn.lt(-1.0)?.where_cond(&hiding, &drawn)?, self.device, self.dtype)
            }
        };
        Ok(Some(self.layout.store(&made)?))
    }

    fn masks(&mut self, masks: &Masks) -> Result<MadeMasks> {
        Ok(MadeMasks([self.mask(&masks.attn_mask, 1)?, self.mask(&masks.key_padding_mask, 1)?], masks.is_causal))
    }
}

struct MadeMasks([Option<Tensor>; 2], bool);

impl MadeMasks {
    fn borrowed(&self) -> AttentionMasks<'_> {
        let Self([attn_mask, key_padding_mask], is_causal) = self;
        AttentionMasks::default()
            .attn_mask(attn_mask.as_ref())
            .key_padding_mask(key_padding_mask.as_ref())
            .is_causal(*is_causal)
    }
}

impl Case {
    pub fn tolerance(&self) -> Tolerance {
        match self {
            Self::Rotary { .. } => Tolerance::Exact,
            Self::Attention { .. } | Self::Embedding { .. } | Self::Head { .. } => Tolerance::SHORT_OP,
            _ => Tolerance::SeveralOps,
        }
    }

    /// Whether it is several ops, with roundings between them.
    pub fn is_a_layer(&self) -> bool {
        matches!(self, Self::Multihead { .. } | Self::Encoder { .. } | Self::Decoder { .. } | Self::Transformer { .. })
    }

    /// The outputs, and then the gradient of each input, learnt mask and parameter.
    pub fn run(&self, device: &Device, dtype: DType, layout: Layout, seed: u64) -> Result<Vec<Tensor>> {
        let mut maker = Maker::new(device, dtype, layout, seed);
        let outputs = self.outputs(&mut maker)?;
        maker.with_gradients(outputs)
    }

    pub fn outputs(&self, maker: &mut Maker) -> Result<Vec<Tensor>> {
        let Maker { device, dtype, .. } = *maker;
        let generator = &mut Generator::new(0);
        let output = match self.clone() {
            Self::Attention { inputs, mask, options } => {
                let [query, key, value] = inputs.map(|shape| maker.input(&shape));
                scaled_dot_product_attention(
                    &query?,
                    &key?,
                    &value?,
                    maker.mask(&mask, 0)?.as_ref(),
                    from_value(options)?,
                )?
            }
            Self::Multihead { inputs, masks, averaged, options } => {
                let inputs: Vec<Tensor> = inputs.iter().map(|shape| maker.input(shape)).collect::<Result<_>>()?;
                let [query, key, value] = [0, 1, 2].map(|index| &inputs[index.min(inputs.len() - 1)]);
                let masks = maker.masks(&masks)?;
                let layer = from_value::<MultiheadAttentionOptions>(options)?.build(dtype, device, generator)?;
                let layer = maker.adopt(layer)?;
                if let Some(averaged) = averaged {
                    let (output, weights) =
                        layer.forward_with_weights(query, key, value, masks.borrowed(), averaged)?;
                    return Ok(vec![output, weights]);
                }
                layer.forward(query, key, value, masks.borrowed())?
            }
            Self::Encoder { input, masks, options } => {
                let x = maker.input(&input)?;
                let masks = maker.masks(&masks)?;
                let layer = from_value::<TransformerEncoderLayerOptions>(options)?.build(dtype, device, generator)?;
                maker.adopt(layer)?.forward_masked(&x, masks.borrowed())?
            }
            Self::Decoder { inputs, masks, options } => {
                let [x, memory] = inputs.map(|shape| maker.input(&shape));
                let [own_masks, memory_masks] = masks.map(|masks| maker.masks(&masks));
                let layer = from_value::<TransformerDecoderLayerOptions>(options)?.build(dtype, device, generator)?;
                maker.adopt(layer)?.forward(&x?, &memory?, own_masks?.borrowed(), memory_masks?.borrowed())?
            }
            Self::Transformer { inputs, masks, options } => {
                let [src, tgt] = inputs.map(|shape| maker.input(&shape));
                let [of_src, of_tgt, of_memory] = masks.map(|masks| maker.masks(&masks));
                let layer = maker.adopt(from_value::<TransformerOptions>(options)?.build(dtype, device, generator)?)?;
                layer.forward(&src?, &tgt?, of_src?.borrowed(), of_tgt?.borrowed(), of_memory?.borrowed())?
            }
            Self::Rotary { input, offset, options } => {
                RotaryEmbedding::new(from_value(options)?)?.forward_at(&maker.input(&input)?, offset)?
            }
            Self::Embedding { ids, options } => {
                let options: EmbeddingOptions = from_value(options)?;
                let ids = maker.layout.store(&maker.indices(&ids, options.num_embeddings)?)?;
                let layer = maker.adopt(options.build(dtype, device, generator)?)?;
                // `max_norm` changes the weight.
                return Ok(vec![layer.forward(&ids)?, layer.weight().detach()]);
            }
            Self::Head { input, classes, bias, options } => {
                let [ref samples @ .., features] = input[..] else { bail!("the input is a scalar") };
                let x = maker.input(&input)?;
                let weight = maker.input(&[classes, features])?;
                let bias = bias.then(|| maker.input(&[classes])).transpose()?;
                let targets = maker.layout.store(&maker.indices(samples, classes)?)?;
                linear_cross_entropy_with(
                    &x,
                    &weight,
                    bias.as_ref(),
                    &targets,
                    from_value::<CrossEntropyOptions>(options)?,
                )?
            }
        };
        Ok(vec![output])
    }
}
