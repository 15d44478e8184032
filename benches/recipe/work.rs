//! The work that is timed, written as users would. `recipe_peer.py` has PyTorch's.

#[path = "composed.rs"]
mod composed;

use anyhow::Result;
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, Var};
use candle_layers::loss::{Loss, cross_entropy};
use candle_layers::optim::{Accumulator, Optimizer, OptimizerConfig};
use candle_layers::{Container, Generator, ModelConfig, autograd, functional};
use composed::Composed;
use serde::{Deserialize, Serialize};
use serde_json::{Value, from_value, json};

use crate::common::random;
use crate::common::turns::{Step, training_step};

const CPU: &Device = &Device::Cpu;
const CLASSES: usize = 10;

/// Options stay JSON, so that PyTorch gets them as they were typed.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum Work {
    /// One step, on square matrices. Clipping, which neither side times, has found whether the gradients are finite.
    Optimiser {
        optimiser: Value,
        tensors: usize,
        side: usize,
        dtype: String,
        #[serde(default)]
        is_clipped: bool,
    },
    /// The loss, and the input's gradient.
    Loss {
        loss: Value,
        shape: [usize; 2],
        has_indices: bool,
    },
    /// A step of AdamW on the layer and a linear one, with a class for each position.
    Recurrent {
        layer: Value,
        batch: usize,
        length: usize,
        width: usize,
        outputs: usize,
    },
    Composed(Composed),
}

impl Work {
    pub fn step(self) -> Result<Step> {
        match self {
            Self::Optimiser { optimiser, tensors, side, dtype, is_clipped } => {
                optimiser_step(from_value(optimiser)?, tensors, side, dtype.parse()?, is_clipped)
            }
            Self::Loss { loss, shape, has_indices } => loss_step(from_value(loss)?, shape, has_indices),
            Self::Composed(work) => work.step(),
            Self::Recurrent { layer, batch, length, width, outputs } => {
                let head = json!({"type": "Linear", "in_features": outputs, "out_features": CLASSES});
                let config: ModelConfig = from_value(json!({"layers": [layer, head]}))?;
                let model = config.build(DType::F32, CPU, &mut Generator::new(0))?;
                let x = random((length, batch, width), DType::F32, 0)?;
                let targets = indices(length * batch, CLASSES)?;
                Ok(training_step(model, move |model| {
                    cross_entropy(&functional::reshape(&model.forward(&x)?, ((), CLASSES))?, &targets)
                }))
            }
        }
    }
}

fn indices(count: usize, classes: usize) -> Result<Tensor> {
    Ok(Tensor::from_iter((0..count).map(|index| (index % classes) as i64), CPU)?)
}

fn optimiser_step(
    config: OptimizerConfig,
    tensors: usize,
    side: usize,
    dtype: DType,
    is_clipped: bool,
) -> Result<Step> {
    let mut model = Container::new();
    let mut gradients = GradStore::default();
    for index in 0..tensors {
        let weight = model.register_parameter(&format!("w{index}"), &random((side, side), dtype, 0)?)?;
        gradients.insert(&weight, random((side, side), dtype, 1)?);
    }
    let mut optimiser = config.build(&model)?;
    if !is_clipped {
        return Ok(Box::new(move || Ok(optimiser.step(&gradients)?)));
    }
    let mut clipped = Accumulator::new(&model);
    clipped.add(&gradients)?;
    clipped.clip_norm(f64::INFINITY)?;
    Ok(Box::new(move || Ok(clipped.step(&mut optimiser)?)))
}

fn loss_step(loss: Loss, shape: [usize; 2], has_indices: bool) -> Result<Step> {
    let probabilities = |seed| anyhow::Ok(candle_nn::ops::sigmoid(&random(&shape, DType::F32, seed)?)?);
    let input = Var::from_tensor(&probabilities(0)?)?;
    let target = if has_indices { indices(shape[0], shape[1])? } else { probabilities(1)? };
    Ok(Box::new(move || Ok(autograd::backward(&loss.forward(&input, &target)?).map(drop)?)))
}
