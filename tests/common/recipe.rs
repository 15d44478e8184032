//! Cases for losses, recurrent layers, optimisers and schedules. `tests/pytorch/recipe_cases.py` takes the same steps.

use anyhow::Result;
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor};
use candle_layers::loss::Loss;
use candle_layers::optim::{LBFGS, Optimizer, OptimizerConfig, Schedule};
use candle_layers::*;
use serde::Deserialize;
use serde_json::{Value, from_value};

use super::bounds::Tolerance;
use super::maker::Maker;
use super::{Layout, vector};

/// RAdam first adapts in its sixth.
const OPTIMISER_STEPS: usize = 7;
const BASE_RATE: f64 = 0.5;

/// Options stay JSON until the case runs, because some are meant to be refused.
#[derive(Clone, Debug, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case", deny_unknown_fields)]
pub enum Case {
    Loss {
        shape: Vec<usize>,
        input: Values,
        target: Values,
        options: Value,
    },
    LossOf {
        operands: Vec<(Values, Vec<usize>)>,
        options: Value,
    },
    Ctc {
        input: Vec<usize>,
        input_lengths: Vec<usize>,
        target_lengths: Vec<usize>,
        options: Value,
    },
    Lstm(Recurrent),
    Gru(Recurrent),
    Rnn(Recurrent),
    /// The last weight has no gradient in the second step.
    Optimiser {
        shapes: Vec<Vec<usize>>,
        options: Value,
    },
    /// Two steps on a convex function.
    Lbfgs {
        shapes: Vec<Vec<usize>>,
        options: Value,
    },
    /// It observes a metric after each step.
    Schedule {
        steps: usize,
        options: Value,
    },
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recurrent {
    input: Vec<usize>,
    /// The shapes of the first ones, if they are given.
    states: Option<Vec<Vec<usize>>>,
    lengths: Option<Vec<usize>>,
    options: Value,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Values {
    Any,
    /// Between 0 and 1.
    Probabilities,
    Classes,
    /// 1 or −1.
    Signs,
    /// From 0 to 4.
    Counts,
}

pub fn cases() -> Vec<Case> {
    serde_json::from_str(include_str!("../data/recipe.json")).unwrap()
}

impl Maker<'_> {
    fn operand(&mut self, kind: Values, shape: &[usize]) -> Result<Tensor> {
        let made = match kind {
            Values::Any => return self.input(shape),
            Values::Probabilities => {
                let values = self.next(shape).affine(0.25, 0.5)?;
                self.track(&values)?
            }
            Values::Counts => self.indices(shape, 5)?.to_dtype(self.dtype)?,
            Values::Signs => self.indices(shape, 2)?.to_dtype(self.dtype)?.affine(2.0, -1.0)?,
            Values::Classes => {
                let mut samples = shape.to_vec();
                let classes = samples.remove(usize::from(shape.len() > 1));
                self.indices(&samples, classes)?
            }
        };
        Ok(self.layout.store(&made)?)
    }
}

impl Case {
    pub fn tolerance(&self) -> Tolerance {
        match self {
            Self::Loss { options, .. } if options["reduction"] != "none" => Tolerance::SHORT_OP,
            Self::Loss { options, .. } if options["type"] == "CrossEntropyLoss" => Tolerance::SHORT_OP,
            Self::Optimiser { options, .. } if options["type"] == "Muon" => Tolerance::SeveralOps,
            Self::Optimiser { options, .. } if options["type"] == "Adafactor" => Tolerance::SeveralOps,
            Self::Loss { .. } | Self::Optimiser { .. } | Self::Schedule { .. } => Tolerance::Exact,
            _ => Tolerance::SeveralOps,
        }
    }

    pub fn is_differentiable(&self) -> bool {
        !matches!(self, Self::Optimiser { .. } | Self::Lbfgs { .. } | Self::Schedule { .. })
    }

    /// The outputs, and then the gradient of each input and parameter.
    pub fn run(&self, device: &Device, dtype: DType, layout: Layout, seed: u64) -> Result<Vec<Tensor>> {
        let mut maker = Maker::new(device, dtype, layout, seed);
        let outputs = self.clone().outputs(&mut maker)?;
        maker.with_gradients(outputs)
    }

    pub fn outputs(self, maker: &mut Maker) -> Result<Vec<Tensor>> {
        let Maker { device, dtype, .. } = *maker;
        macro_rules! recur {
            ($options:ty, $case:expr, $state:expr) => {{
                let Recurrent { input, states, lengths, options } = $case;
                let x = maker.input(&input)?;
                let states = states.map(|shapes| shapes.iter().map(|shape| maker.input(shape)).collect());
                let state = states.transpose()?.map($state);
                let layer = from_value::<$options>(options)?.build(dtype, device, &mut Generator::new(0))?;
                match lengths {
                    Some(lengths) => maker.adopt(layer)?.forward_with_lengths(&x, &lengths, state.as_ref())?,
                    None => maker.adopt(layer)?.forward_with_state(&x, state.as_ref())?,
                }
            }};
        }
        let only = |states: Vec<Tensor>| states[0].clone();
        match self {
            Self::Loss { shape, input, target, options } => {
                let input = maker.operand(input, &shape)?;
                Ok(vec![from_value::<Loss>(options)?.forward(&input, &maker.operand(target, &shape)?)?])
            }
            Self::LossOf { operands, options } => {
                let operands = operands.iter().map(|(kind, shape)| maker.operand(*kind, shape));
                let operands: Vec<Tensor> = operands.collect::<Result<_>>()?;
                Ok(vec![from_value::<Loss>(options)?.forward_many(&Vec::from_iter(&operands))?])
            }
            Self::Ctc { input, input_lengths, target_lengths, options } => {
                let options: loss::CTCOptions = from_value(options)?;
                let log_probs = log_softmax(&maker.input(&input)?, LogSoftmaxOptions::default().dim(-1))?;
                let width = target_lengths.iter().max().unwrap_or(&0) + 1;
                let labels = super::values(&maker.indices(&[target_lengths.len(), width], input[2] - 1)?);
                let past_blank = |label: f64| label as u32 + u32::from(label as usize >= options.blank);
                let targets = Tensor::from_iter(labels.into_iter().map(past_blank), &Device::Cpu)?;
                let targets = targets.reshape(((), width))?;
                Ok(vec![loss::ctc_loss_with(&log_probs, &targets, &input_lengths, &target_lengths, options)?])
            }
            Self::Lstm(case) => {
                let pair = |states: Vec<Tensor>| LSTMState { h: states[0].clone(), c: states[1].clone() };
                let (y, LSTMState { h, c }) = recur!(LSTMOptions, case, pair);
                Ok(vec![y, h, c])
            }
            Self::Gru(case) => Ok(<[_; 2]>::from(recur!(GRUOptions, case, only)).into()),
            Self::Rnn(case) => Ok(<[_; 2]>::from(recur!(RNNOptions, case, only)).into()),
            Self::Lbfgs { shapes, options } => minimised_weights(maker, &shapes, options),
            Self::Optimiser { shapes, options } => stepped_weights(maker, &shapes, &from_value(options)?),
            Self::Schedule { steps, options } => {
                let mut schedule: Schedule = from_value(options)?;
                let mut rates = Vec::new();
                for (step, metric) in super::values(&maker.next(&[steps])).into_iter().enumerate() {
                    rates.push(schedule.learning_rate(BASE_RATE, step));
                    schedule.observe(metric);
                }
                Ok(vec![vector(&rates, device, dtype)])
            }
        }
    }
}

fn model_of(maker: &mut Maker, shapes: &[Vec<usize>]) -> Result<Container> {
    let mut model = Container::new();
    for (index, shape) in shapes.iter().enumerate() {
        model.register_parameter(&format!("w{index}"), &maker.variable(shape, 1.0)?)?;
    }
    Ok(model)
}

fn minimised_weights(maker: &mut Maker, shapes: &[Vec<usize>], options: Value) -> Result<Vec<Tensor>> {
    use functional::{add, cat, mean_all, reshape, sqr, sqrt, sub, sum_all, to_dtype};
    let model = model_of(maker, shapes)?;
    let weights = model.parameters();
    let goals: Vec<Tensor> = shapes.iter().map(|shape| maker.constant(shape)).collect::<Result<_>>()?;
    let wide = if maker.dtype == DType::F64 { DType::F64 } else { DType::F32 };
    let flat = |parts: &[Tensor]| {
        let parts = parts.iter().map(|part| reshape(part, ((),))).collect::<candle_core::Result<Vec<_>>>()?;
        to_dtype(&cat(&parts, 0)?, wide)
    };
    let mut optimiser = LBFGS::new(model.trainable_variables(), from_value(options)?)?;
    for _ in 0..2 {
        optimiser.step(|| {
            let gaps = sub(&flat(&weights)?, flat(&goals)?)?;
            let squares = sqr(&gaps)?;
            add(&sum_all(&add(&sqrt(&add(&squares, 1.0)?)?, &squares)?)?, sqr(&mean_all(&gaps)?)?)
        })?;
    }
    Ok(weights.iter().map(Tensor::detach).collect())
}

fn stepped_weights(maker: &mut Maker, shapes: &[Vec<usize>], config: &OptimizerConfig) -> Result<Vec<Tensor>> {
    let model = model_of(maker, shapes)?;
    let weights = model.parameters();
    let mut optimiser = config.build(&model)?;
    for step in 0..OPTIMISER_STEPS {
        let mut gradients = GradStore::default();
        for weight in &weights[..weights.len() - usize::from(step == 1)] {
            gradients.insert(weight, maker.constant(weight.dims())?);
        }
        optimiser.step(&gradients)?;
    }
    Ok(weights.iter().map(Tensor::detach).collect())
}
