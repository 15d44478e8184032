//! Whole models: the loss of one batch, and then the gradient of each parameter.

use anyhow::{Context, Result};
use candle_core::{DType, Device, Module, Tensor};
use candle_layers::functional::{add, reshape, transpose};
use candle_layers::loss::{cross_entropy, linear_cross_entropy};
use candle_layers::*;
use serde_json::{Value, json};

use super::step::{layer_norm_and_gelu, network};
use super::{place, random, values};

const CLASSES: usize = 10;

pub fn mlp(device: &Device, dtype: DType, seed: u64) -> Result<Vec<Vec<f64>>> {
    classifier(&network(&[32, 64, 48, CLASSES], layer_norm_and_gelu), &[16, 32], device, dtype, seed)
}

/// It has no ReLU and no max pool: a rounding on the other side of a kink would change whole gradients.
pub fn convolutional_net(device: &Device, dtype: DType, seed: u64) -> Result<Vec<Vec<f64>>> {
    let config = json!({"layers": [
        {"type": "conv2d", "in_channels": 3, "out_channels": 8, "kernel_size": 3, "padding": 1, "bias": false},
        {"type": "batch_norm2d", "num_features": 8},
        "silu",
        {"type": "conv2d", "in_channels": 8, "out_channels": 8, "kernel_size": 3, "padding": 1, "groups": 8},
        {"type": "avg_pool2d", "kernel_size": 2},
        {"type": "conv2d", "in_channels": 8, "out_channels": 16, "kernel_size": 3, "stride": 2, "padding": 1},
        "gelu",
        "flatten",
        {"type": "linear", "in_features": 64, "out_features": CLASSES},
    ]});
    classifier(&config, &[4, 3, 8, 8], device, dtype, seed)
}

fn classifier(config: &Value, shape: &[usize], device: &Device, dtype: DType, seed: u64) -> Result<Vec<Vec<f64>>> {
    let config: ModelConfig = serde_json::from_value(config.clone())?;
    let model = config.build(dtype, device, &mut Generator::new(seed))?;
    let x = place(&random(shape, seed), device, dtype);
    let classes = Tensor::from_iter((0..shape[0]).map(|sample| (sample % CLASSES) as u32), device)?;
    loss_and_gradients(&model, &cross_entropy(&model.forward(&x)?, &classes)?)
}

fn loss_and_gradients(model: &dyn Layer, loss: &Tensor) -> Result<Vec<Vec<f64>>> {
    let gradients = autograd::backward(loss)?;
    let mut tensors = vec![values(loss)];
    for (name, parameter) in model.named_parameters() {
        tensors.push(values(gradients.get(&parameter).with_context(|| format!("{name} got no gradient"))?));
    }
    Ok(tensors)
}

const VOCABULARY: usize = 50;
const WIDTH: usize = 32;
const HEAD_SIZE: usize = 8;
/// Two heads of keys and values serve the four of queries.
const KEY_WIDTH: usize = 2 * HEAD_SIZE;
const INNER_WIDTH: usize = 48;

/// Two blocks with grouped-query attention, under a head that is tied to the embedding.
pub fn llama(device: &Device, dtype: DType, seed: u64) -> Result<Vec<Vec<f64>>> {
    let generator = &mut Generator::new(seed);
    let model = Llama {
        embedding: EmbeddingOptions::new(VOCABULARY, WIDTH).build(dtype, device, generator)?,
        blocks: vec![Block::new(dtype, device, generator)?, Block::new(dtype, device, generator)?],
        norm: RMSNormOptions::new(vec![WIDTH]).build(dtype, device)?,
    };
    Init::Normal(NormalOptions::default().std(0.25)).fill(model.embedding.weight(), generator)?;
    let tokens = |first: usize| Tensor::from_iter((first..first + 24).map(|at| (at * at % VOCABULARY) as u32), device);

    let mut hidden = model.embedding.forward(&tokens(0)?.reshape((2, 12))?)?;
    for block in &model.blocks {
        hidden = block.forward(&hidden)?;
    }
    let rows = reshape(&model.norm.forward(&hidden)?, ((), WIDTH))?;
    loss_and_gradients(&model, &linear_cross_entropy(&rows, model.embedding.weight(), &tokens(1)?)?)
}

#[derive(Clone)]
struct Llama {
    embedding: Embedding,
    blocks: Vec<Block>,
    norm: RMSNorm,
}

impl_layer!(Llama { embedding, blocks, norm });

#[derive(Clone)]
struct Block {
    attention_norm: RMSNorm,
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    mlp_norm: RMSNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl_layer!(Block { attention_norm, query, key, value, output, mlp_norm, gate, up, down });

impl Block {
    fn new(dtype: DType, device: &Device, generator: &mut Generator) -> Result<Self> {
        let norm = || RMSNormOptions::new(vec![WIDTH]).build(dtype, device);
        let mut linear =
            |inputs, outputs| LinearOptions::new(inputs, outputs).bias(false).build(dtype, device, generator);
        Ok(Self {
            attention_norm: norm()?,
            query: linear(WIDTH, WIDTH)?,
            key: linear(WIDTH, KEY_WIDTH)?,
            value: linear(WIDTH, KEY_WIDTH)?,
            output: linear(WIDTH, WIDTH)?,
            mlp_norm: norm()?,
            gate: linear(WIDTH, INNER_WIDTH)?,
            up: linear(WIDTH, INNER_WIDTH)?,
            down: linear(INNER_WIDTH, WIDTH)?,
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let x = add(x, &self.attend(&self.attention_norm.forward(x)?)?)?;
        let normed = self.mlp_norm.forward(&x)?;
        let gated = swiglu_pair(&self.gate.forward(&normed)?, &self.up.forward(&normed)?)?;
        Ok(add(&x, &self.down.forward(&gated)?)?)
    }

    fn attend(&self, x: &Tensor) -> Result<Tensor> {
        let (batch, length, _) = x.dims3()?;
        let heads =
            |projection: &Linear| transpose(&reshape(&projection.forward(x)?, (batch, length, (), HEAD_SIZE))?, 1, 2);
        let rotary = RotaryEmbedding::new(RotaryEmbeddingOptions::new(HEAD_SIZE))?;
        let queries = rotary.forward_at(&heads(&self.query)?, 0)?;
        let keys = rotary.forward_at(&heads(&self.key)?, 0)?;
        let options = AttentionOptions::default().is_causal(true).enable_gqa(true);
        let mixed = scaled_dot_product_attention(&queries, &keys, &heads(&self.value)?, None, options)?;
        Ok(self.output.forward(&reshape(&transpose(&mixed, 1, 2)?, x.shape())?)?)
    }
}
