//! A small model of each kind, trained for a few steps on one batch.

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Module, Tensor};
use candle_layers::functional::{add, reshape, transpose};
use candle_layers::lora::{self, LoraOptions, TargetModules};
use candle_layers::loss::{cross_entropy, head_cross_entropy};
use candle_layers::optim::{Accumulator, AdamW, Optimizer, ParamsAdamW};
use candle_layers::*;
use serde_json::{Value, json};

use super::step::{layer_norm_and_gelu, network};
use super::{place, random, values};

const CLASSES: usize = 10;
const STEPS: usize = 3;

type Build = fn(&Device, DType, u64) -> Result<Training>;

pub const KINDS: [(&str, Build); 7] = [
    ("an MLP", mlp),
    ("a convolutional net", convolutional_net),
    ("an encoder", encoder),
    ("a recurrent net", recurrent_net),
    ("a small Llama", |device, dtype, seed| llama(Tuning::Whole, device, dtype, seed)),
    ("a Llama with LoRA", |device, dtype, seed| llama(Tuning::Lora, device, dtype, seed)),
    ("a 4-bit Llama with LoRA", |device, dtype, seed| llama(Tuning::QuantizedLora, device, dtype, seed)),
];

pub struct Training {
    model: Box<dyn Layer>,
    loss: Box<dyn Fn() -> Result<Tensor>>,
}

impl Training {
    fn new<M: Layer + Clone>(model: M, loss: impl Fn(&M) -> Result<Tensor> + 'static) -> Self {
        Self { model: Box::new(model.clone()), loss: Box::new(move || loss(&model)) }
    }

    /// Each parameter's first gradient, and then the losses, which must fall.
    pub fn train(self) -> Result<Vec<Vec<f64>>> {
        // With a small `eps`, rounding could turn a step round wherever a gradient is near zero.
        let params = ParamsAdamW { lr: 0.05, eps: 0.1, ..ParamsAdamW::default() };
        let mut optimiser = AdamW::new(self.model.trainable_variables(), params)?;
        let mut gradients = Accumulator::new(&*self.model);
        let mut tensors = Vec::new();
        let mut losses = Vec::new();
        for step in 0..STEPS {
            let loss = (self.loss)()?;
            gradients.backward(&loss)?;
            if step == 0 {
                tensors.extend(
                    self.model.named_parameters().iter().filter_map(|(name, _)| gradients.get(name)).map(values),
                );
            }
            gradients.clip_norm(1.0)?;
            gradients.step(&mut optimiser)?;
            gradients.zero_grad();
            losses.extend(values(&loss));
        }
        ensure!(losses[STEPS - 1] < losses[0], "the losses {losses:?} don't fall");
        tensors.push(losses);
        Ok(tensors)
    }
}

fn mlp(device: &Device, dtype: DType, seed: u64) -> Result<Training> {
    classifier(&network(&[32, 64, 48, CLASSES], layer_norm_and_gelu), &[16, 32], device, dtype, seed)
}

/// It has no ReLU and no max pool: a rounding on the other side of a kink would change whole gradients.
fn convolutional_net(device: &Device, dtype: DType, seed: u64) -> Result<Training> {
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

fn encoder(device: &Device, dtype: DType, seed: u64) -> Result<Training> {
    let config = json!({"layers": [
        {"type": "transformer_encoder_layer", "d_model": 16, "nhead": 2, "dim_feedforward": 32, "activation": "gelu", "batch_first": true},
        "flatten",
        {"type": "linear", "in_features": 96, "out_features": CLASSES},
    ]});
    classifier(&config, &[8, 6, 16], device, dtype, seed)
}

fn recurrent_net(device: &Device, dtype: DType, seed: u64) -> Result<Training> {
    let config = json!({"layers": [
        {"type": "lstm", "input_size": 8, "hidden_size": 16, "batch_first": true},
        {"type": "gru", "input_size": 16, "hidden_size": 16, "batch_first": true},
        "flatten",
        {"type": "linear", "in_features": 64, "out_features": CLASSES},
    ]});
    classifier(&config, &[8, 4, 8], device, dtype, seed)
}

fn classifier(config: &Value, shape: &[usize], device: &Device, dtype: DType, seed: u64) -> Result<Training> {
    let config: ModelConfig = serde_json::from_value(config.clone())?;
    let model = config.build(dtype, device, &mut Generator::new(seed))?;
    let x = place(&random(shape, seed), device, dtype);
    let classes = Tensor::from_iter((0..shape[0]).map(|sample| (sample % CLASSES) as u32), device)?;
    Ok(Training::new(model, move |model| Ok(cross_entropy(&model.forward(&x)?, &classes)?)))
}

const VOCABULARY: usize = 50;
const WIDTH: usize = 32;
const HEAD_SIZE: usize = 8;
/// Two heads of keys and values serve the four of queries.
const KEY_WIDTH: usize = 2 * HEAD_SIZE;
const INNER_WIDTH: usize = 48;

#[derive(PartialEq)]
enum Tuning {
    Whole,
    Lora,
    QuantizedLora,
}

/// Two blocks with grouped-query attention, under a head that is tied to the embedding.
fn llama(tuning: Tuning, device: &Device, dtype: DType, seed: u64) -> Result<Training> {
    let generator = &mut Generator::new(seed);
    let mut model = Llama {
        embedding: EmbeddingOptions::new(VOCABULARY, WIDTH).build(dtype, device, generator)?,
        blocks: vec![Block::new(dtype, device, generator)?, Block::new(dtype, device, generator)?],
        norm: RMSNormOptions::new(vec![WIDTH]).build(dtype, device)?,
    };
    Init::Normal(NormalOptions::default().std(0.25)).fill(model.embedding.weight(), generator)?;
    if tuning == Tuning::QuantizedLora {
        quant::quantize(&mut model, &quant::QuantizeOptions::default().group_size(32))?;
    }
    if tuning != Tuning::Whole {
        lora::attach(&mut model, &LoraOptions::new(TargetModules::AllLinear).r(4), generator)?;
    }
    let tokens = |first: usize| Tensor::from_iter((first..first + 24).map(|at| (at * at % VOCABULARY) as u32), device);
    let [inputs, targets] = [tokens(0)?.reshape((2, 12))?, tokens(1)?];

    Ok(Training::new(model, move |model| {
        let mut hidden = model.embedding.forward(&inputs)?;
        for block in &model.blocks {
            hidden = block.forward(&hidden)?;
        }
        let rows = reshape(&model.norm.forward(&hidden)?, ((), WIDTH))?;
        Ok(head_cross_entropy(&rows, &Linear::tied_to(&model.embedding), &targets)?)
    }))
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
