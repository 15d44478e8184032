//! The networks and their steps, written as users would. `vision_peer.py` has PyTorch's.

#[path = "../../examples/resnet18/model.rs"]
mod resnet;

use anyhow::Result;
use candle_core::{DType, Device, ModuleT, Tensor, Var};
use candle_layers::functional::flatten;
use candle_layers::loss::cross_entropy;
use candle_layers::*;
use serde::{Deserialize, Serialize};

use crate::common::random;
use crate::common::turns::{Step, training_step};

const CPU: &Device = &Device::Cpu;
const CLASSES: usize = 10;

/// Each row's name, its network, batch and image size, and whether it trains.
pub const NETWORKS: [(&str, Network, usize, usize, bool); 8] = [
    ("plain, 64 × 32²", Network::Plain, 64, 32, true),
    ("plain, 640 × 32²", Network::Plain, 640, 32, true),
    ("separable, 16 × 96²", Network::Separable, 16, 96, true),
    ("separable, 160 × 96²", Network::Separable, 160, 96, true),
    ("separable inference, 1 × 96²", Network::Separable, 1, 96, false),
    ("ResNet-18, 16 × 224²", Network::ResNet, 16, 224, true),
    ("ResNet-18 inference, 16 × 224²", Network::ResNet, 16, 224, false),
    ("ResNet-18 inference, 1 × 224²", Network::ResNet, 1, 224, false),
];

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Network {
    Plain,
    Separable,
    ResNet,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Work {
    /// A step of AdamW on the cross-entropy of one batch, or a forward pass in evaluation.
    Network { network: Network, batch: usize, size: usize, training: bool },
    /// A step of AdamW on the loss of a Wasserstein critic with a gradient penalty, for a batch of 32 × 32 images.
    Critic { critic: serde_json::Value, batch: usize },
    /// One layer's forward pass and all its gradients.
    Layer { layer: serde_json::Value, shape: Vec<usize>, dtype: String },
}

#[derive(Clone)]
struct Unit {
    conv: Conv2d,
    norm: BatchNorm2d,
    activation: ReLU,
    pool: Option<MaxPool2d>,
}

impl_layer!(Unit { conv, norm, activation, pool });

#[derive(Clone)]
struct Classifier {
    units: Vec<Unit>,
    mean: Option<AdaptiveAvgPool2d>,
    head: Linear,
}

impl_layer!(Classifier { units, mean, head });

impl Classifier {
    /// Each convolution comes with whether a pool follows it.
    fn new(convs: Vec<(Conv2dOptions, bool)>, mean: Option<AdaptiveAvgPool2d>, features: usize) -> Result<Self> {
        let generator = &mut Generator::new(0);
        let mut units = Vec::new();
        for (conv, pools) in convs {
            units.push(Unit {
                norm: BatchNorm2dOptions::new(conv.out_channels).build(DType::F32, CPU, generator)?,
                conv: conv.bias(false).build(DType::F32, CPU, generator)?,
                activation: ReLU::default(),
                pool: pools.then(|| MaxPool2d::new(MaxPool2dOptions::new(2))).transpose()?,
            });
        }
        Ok(Self { units, mean, head: LinearOptions::new(features, CLASSES).build(DType::F32, CPU, generator)? })
    }

    fn plain() -> Result<Self> {
        let conv = |inputs, outputs| Conv2dOptions::new(inputs, outputs, 3).padding(1);
        let convs = vec![(conv(3, 32), false), (conv(32, 64), true), (conv(64, 128), true), (conv(128, 128), true)];
        Self::new(convs, None, 128 * 4 * 4)
    }

    fn separable() -> Result<Self> {
        let mut convs = vec![(Conv2dOptions::new(3, 32, 3).stride(2).padding(1), false)];
        for (inputs, outputs, stride) in [(32, 64, 1), (64, 128, 2), (128, 128, 1), (128, 256, 2)] {
            convs.push((Conv2dOptions::new(inputs, inputs, 3).stride(stride).padding(1).groups(inputs), false));
            convs.push((Conv2dOptions::new(inputs, outputs, 1), false));
        }
        Self::new(convs, Some(AdaptiveAvgPool2d::new(AdaptiveAvgPool2dOptions::new(1))?), 256)
    }
}

impl ModuleT for Classifier {
    fn forward_t(&self, x: &Tensor, train: bool) -> candle_core::Result<Tensor> {
        let mut x = x.clone();
        for Unit { conv, norm, activation, pool } in &self.units {
            x = x.apply(conv)?.apply_t(norm, train)?.apply(activation)?.apply(&pool.as_ref())?;
        }
        flatten(&x.apply(&self.mean.as_ref())?, FlattenOptions::default())?.apply(&self.head)
    }
}

impl Work {
    pub fn step(self) -> Result<Step> {
        match self {
            Self::Network { network, batch, size, training } => {
                let x = random((batch, 3, size, size), DType::F32, 0)?;
                match network {
                    Network::Plain => network_step(Classifier::plain()?, x, training),
                    Network::Separable => network_step(Classifier::separable()?, x, training),
                    Network::ResNet => {
                        network_step(resnet::ResNet::new(1000, CPU, &mut Generator::new(0))?, x, training)
                    }
                }
            }
            Self::Critic { critic, batch } => critic_step(&serde_json::from_value(critic)?, batch),
            Self::Layer { layer, shape, dtype } => layer_step(serde_json::from_value(layer)?, shape, dtype.parse()?),
        }
    }
}

fn network_step(model: impl Layer + ModuleT + Clone, x: Tensor, training: bool) -> Result<Step> {
    if !training {
        let model = model.inference_copy()?;
        return Ok(Box::new(move || Ok(model.forward_t(&x, false).map(drop)?)));
    }
    let targets = Tensor::from_iter((0..x.dim(0)?).map(|row| (row % CLASSES) as u32), CPU)?;
    Ok(training_step(model, move |model| cross_entropy(&model.forward_t(&x, true)?, &targets)))
}

fn critic_step(config: &ModelConfig, batch: usize) -> Result<Step> {
    let real = random((batch, 3, 32, 32), DType::F32, 0)?;
    let fake = random((batch, 3, 32, 32), DType::F32, 1)?;
    Ok(training_step(config.build(DType::F32, CPU, &mut Generator::new(0))?, move |critic| {
        let share = Tensor::rand(0f32, 1.0, (batch, 1, 1, 1), CPU)?;
        let between = Var::from_tensor(&((&real - &fake)?.broadcast_mul(&share)? + &fake)?)?;
        let [slopes] = autograd::grad(&critic.forward(&between)?, [&between])?;
        let penalty = (slopes.flatten_from(1)?.sqr()?.sum(1)?.sqrt()? - 1.0)?.sqr()?.mean_all()?;
        (critic.forward(&fake)? - critic.forward(&real)?)?.mean_all()? + penalty * 10.0
    }))
}

/// The input and the output's gradient have their channels last, as they do within a network.
fn layer_step(layer: LayerConfig, shape: Vec<usize>, dtype: DType) -> Result<Step> {
    let model = ModelConfig::new([layer]).build(dtype, CPU, &mut Generator::new(0))?;
    let channels_last = |x: Tensor| functional::interpolate(&x, UpsampleOptions::default().scale_factor(1.0));
    let x = Var::from_tensor(&random(shape, dtype, 0)?)?;
    let x = channels_last(x.into_inner())?;
    let upstream = channels_last(random(model.forward(&x)?.shape(), dtype, 1)?)?;
    Ok(Box::new(move || {
        let (_, backward) = candle_layers::testing::isolate_backward(|| model.forward(&x))?;
        Ok(backward(&upstream).map(drop)?)
    }))
}
