//! The layers and losses that are composed of other ops: a forward pass, and all the gradients.

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor, Var};
use candle_layers::loss::{Loss, ctc_loss};
use candle_layers::*;
use serde::{Deserialize, Serialize};
use serde_json::{Value, from_value};

use crate::common::random;
use crate::common::turns::Step;

const CPU: &Device = &Device::Cpu;

type Forward = Box<dyn Fn(&[Tensor]) -> candle_core::Result<Tensor>>;

#[derive(Serialize, Deserialize)]
pub struct Composed {
    /// PyTorch's class.
    name: String,
    options: Value,
    /// The shapes of the tracked inputs, whose values lie between 0 and 1.
    inputs: Vec<Vec<usize>>,
    /// The shape of the ids, the labels or the signs that follow them.
    #[serde(default)]
    ids: Vec<usize>,
}

impl Composed {
    pub fn step(self) -> Result<Step> {
        let input = |(shape, seed): (&Vec<usize>, u64)| {
            let values = candle_nn::ops::sigmoid(&random(&shape[..], DType::F32, seed)?)?;
            Ok(Var::from_tensor(&values)?.into_inner())
        };
        let inputs: Vec<Tensor> = self.inputs.iter().zip(0..).map(input).collect::<Result<_>>()?;
        let forward = self.forward()?;
        let upstream = random(forward(&inputs)?.shape(), DType::F32, 9)?;
        Ok(Box::new(move || Ok(autograd::backward(&functional::mul(&forward(&inputs)?, &upstream)?).map(drop)?)))
    }

    /// Scattered numbers below `count`.
    fn ids_below(&self, count: usize) -> Result<Tensor> {
        let ids = (0..self.ids.iter().product()).map(|index: usize| (index * 7919 % count) as i64);
        Ok(Tensor::from_iter(ids, CPU)?.reshape(&self.ids[..])?)
    }

    fn forward(&self) -> Result<Forward> {
        let (options, generator) = (self.options.clone(), &mut Generator::new(0));
        let mut config = options.clone();
        config["type"] = self.name.clone().into();
        Ok(match &*self.name {
            "Bilinear" => {
                let layer = from_value::<BilinearOptions>(options)?.build(DType::F32, CPU, generator)?;
                Box::new(move |x| layer.forward(&x[0], &x[1]))
            }
            "EmbeddingBag" => {
                let layer = from_value::<EmbeddingBagOptions>(options)?.build(DType::F32, CPU, generator)?;
                let ids = self.ids_below(layer.options().num_embeddings)?;
                Box::new(move |_| layer.forward(&ids))
            }
            "MaxUnpool2d" => {
                let pool = MaxPool2d::new(from_value(options.clone())?)?;
                let unpool = MaxUnpool2d::new(from_value(options)?)?;
                Box::new(move |x| pool.forward_with_indices(&x[0]).and_then(|(y, ids)| unpool.forward(&y, &ids)))
            }
            "CosineSimilarity" => Box::new(|x| CosineSimilarity::default().forward(&x[0], &x[1])),
            "PairwiseDistance" => Box::new(|x| PairwiseDistance::default().forward(&x[0], &x[1])),
            "LSTMCell" => {
                let cell = from_value::<LSTMCellOptions>(options)?.build(DType::F32, CPU, generator)?;
                Box::new(move |x| {
                    let sequence = x[0].detach();
                    let mut state = cell.forward(&sequence.get(0)?, None)?;
                    for step in 1..sequence.dim(0)? {
                        state = cell.forward(&sequence.get(step)?, Some(&state))?;
                    }
                    Ok(state.h)
                })
            }
            "LSTM" => {
                let layer = from_value::<LSTMOptions>(options)?.build(DType::F32, CPU, generator)?;
                let lengths = Vec::from_iter((0..self.inputs[0][1]).map(|line| self.inputs[0][0] - 2 * line));
                Box::new(move |x| Ok(layer.forward_with_lengths(&x[0], &lengths, None)?.0))
            }
            "CTCLoss" => {
                let [steps, batch, classes] = [0, 1, 2].map(|dim| self.inputs[0][dim]);
                let (targets, labels) = ((self.ids_below(classes - 1)? + 1.0)?, self.ids[1]);
                Box::new(move |x| {
                    let log_probs = log_softmax(&x[0], LogSoftmaxOptions::default().dim(-1))?;
                    ctc_loss(&log_probs, &targets, &vec![steps; batch], &vec![labels; batch])
                })
            }
            name if name.ends_with("Loss") => {
                let loss: Loss = from_value(config)?;
                let target = match name {
                    _ if self.ids.is_empty() => None,
                    "MultiMarginLoss" => Some(self.ids_below(self.inputs[0][1])?),
                    _ => Some(self.ids_below(2)?.to_dtype(DType::F32)?.affine(2.0, -1.0)?),
                };
                Box::new(move |x| loss.forward_many(&Vec::from_iter(x.iter().chain(&target))))
            }
            _ => {
                let model = ModelConfig::new([from_value::<LayerConfig>(config)?]).build(DType::F32, CPU, generator)?;
                Box::new(move |x| model.forward(&x[0]))
            }
        })
    }
}
