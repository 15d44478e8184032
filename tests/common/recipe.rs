//! Cases for losses, recurrent layers, optimisers and schedules. `tests/pytorch/recipe_cases.py` takes the same steps.

use anyhow::Result;
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor};
use candle_layers::loss::Loss;
use candle_layers::optim::{Optimizer, OptimizerConfig, Schedule};
use candle_layers::*;
use serde::Deserialize;
use serde_json::{Value, from_value};

use super::bounds::Tolerance;
use super::maker::Maker;
use super::{Layout, vector};

const OPTIMISER_STEPS: usize = 5;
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
    /// `states` has the shapes of the first ones, if they are given.
    Lstm {
        input: Vec<usize>,
        states: Option<[Vec<usize>; 2]>,
        options: Value,
    },
    Gru {
        input: Vec<usize>,
        states: Option<[Vec<usize>; 1]>,
        options: Value,
    },
    /// The last weight has no gradient in the second step.
    Optimiser {
        shapes: Vec<Vec<usize>>,
        options: Value,
    },
    /// It observes a metric after each step.
    Schedule {
        steps: usize,
        options: Value,
    },
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Values {
    Any,
    /// Between 0 and 1.
    Probabilities,
    Classes,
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
            Self::Lstm { .. } | Self::Gru { .. } => Tolerance::SeveralOps,
            Self::Loss { .. } | Self::Optimiser { .. } | Self::Schedule { .. } => Tolerance::Exact,
        }
    }

    pub fn is_differentiable(&self) -> bool {
        matches!(self, Self::Loss { .. } | Self::Lstm { .. } | Self::Gru { .. })
    }

    /// The outputs, and then the gradient of each input and parameter.
    pub fn run(&self, device: &Device, dtype: DType, layout: Layout, seed: u64) -> Result<Vec<Tensor>> {
        let mut maker = Maker::new(device, dtype, layout, seed);
        let outputs = self.clone().outputs(&mut maker)?;
        maker.with_gradients(outputs)
    }

    pub fn outputs(self, maker: &mut Maker) -> Result<Vec<Tensor>> {
        let Maker { device, dtype, .. } = *maker;
        let generator = &mut Generator::new(0);
        match self {
            Self::Loss { shape, input, target, options } => {
                let input = maker.operand(input, &shape)?;
                Ok(vec![from_value::<Loss>(options)?.forward(&input, &maker.operand(target, &shape)?)?])
            }
            Self::Lstm { input, states, options } => {
                let x = maker.input(&input)?;
                let state = states.map(|[h, c]| anyhow::Ok(LSTMState { h: maker.input(&h)?, c: maker.input(&c)? }));
                let layer = maker.adopt(from_value::<LSTMOptions>(options)?.build(dtype, device, generator)?)?;
                let (y, LSTMState { h, c }) = layer.forward_with_state(&x, state.transpose()?.as_ref())?;
                Ok(vec![y, h, c])
            }
            Self::Gru { input, states, options } => {
                let x = maker.input(&input)?;
                let state = states.map(|[h]| maker.input(&h));
                let layer = maker.adopt(from_value::<GRUOptions>(options)?.build(dtype, device, generator)?)?;
                Ok(<[_; 2]>::from(layer.forward_with_state(&x, state.transpose()?.as_ref())?).into())
            }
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

fn stepped_weights(maker: &mut Maker, shapes: &[Vec<usize>], config: &OptimizerConfig) -> Result<Vec<Tensor>> {
    let mut model = Container::new();
    for (index, shape) in shapes.iter().enumerate() {
        model.register_parameter(&format!("w{index}"), &maker.variable(shape, 1.0)?)?;
    }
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
