//! Optimisers, which update each weight in place and in one pass.
//!
//! As in candle-nn, a variable that isn't given to one is simply not trained. One that the model gets later, such as a
//! LoRA adapter, is an error, and so is a gradient that isn't finite.

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var};
pub use candle_nn::{Optimizer, ParamsAdamW};

use crate::autograd::{backward_retaining_graph, check_reached_a_variable};
use crate::optim::{self, AnyOptimizer, OptimizerConfig, SGDOptions};
use crate::tensor::Time;
use crate::tensor::parameters::Status;

/// Gradient descent, with no momentum.
#[derive(Debug)]
pub struct SGD {
    variables: Vec<Var>,
    learning_rate: f64,
    made: Time,
}

impl Optimizer for SGD {
    type Config = f64;

    fn new(mut variables: Vec<Var>, learning_rate: f64) -> Result<Self> {
        variables.retain(|variable| variable.dtype().is_float());
        Ok(Self { variables, learning_rate, made: Time::now() })
    }

    fn step(&mut self, gradients: &GradStore) -> Result<()> {
        let config = OptimizerConfig::new(SGDOptions::default().lr(self.learning_rate));
        let mut optimiser = AnyOptimizer::new(self.variables.clone(), config)?;
        optimiser.ignore(left_out(gradients, self.made)?);
        optimiser.step(gradients)
    }

    fn backward_step(&mut self, loss: &Tensor) -> Result<()> {
        self.step(&gradients_of(loss)?)
    }

    fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    fn set_learning_rate(&mut self, lr: f64) {
        self.learning_rate = lr;
    }
}

impl SGD {
    /// The variables.
    pub fn into_inner(self) -> Vec<Var> {
        self.variables
    }

    /// Adds a variable.
    pub fn push(&mut self, var: &Var) {
        self.variables.push(var.clone());
    }
}

/// Adam with decoupled weight decay. [`optim::AdamW`] also saves its state.
#[derive(Debug)]
pub struct AdamW {
    optimiser: optim::AdamW,
    made: Time,
}

impl Optimizer for AdamW {
    type Config = ParamsAdamW;

    fn new(variables: Vec<Var>, params: ParamsAdamW) -> Result<Self> {
        Ok(Self { optimiser: optim::AdamW::new(variables, params)?, made: Time::now() })
    }

    fn step(&mut self, gradients: &GradStore) -> Result<()> {
        self.optimiser.ignore(left_out(gradients, self.made)?);
        self.optimiser.step(gradients)
    }

    fn backward_step(&mut self, loss: &Tensor) -> Result<()> {
        self.step(&gradients_of(loss)?)
    }

    fn learning_rate(&self) -> f64 {
        self.optimiser.learning_rate()
    }

    fn set_learning_rate(&mut self, lr: f64) {
        self.optimiser.set_learning_rate(lr);
    }
}

impl AdamW {
    /// An optimiser with this learning rate, and the other defaults.
    pub fn new_lr(vars: Vec<Var>, learning_rate: f64) -> Result<Self> {
        Self::new(vars, ParamsAdamW { lr: learning_rate, ..ParamsAdamW::default() })
    }

    /// The hyperparameters.
    pub fn params(&self) -> &ParamsAdamW {
        self.optimiser.params()
    }

    /// Replaces the hyperparameters. The next step checks them.
    pub fn set_params(&mut self, params: ParamsAdamW) {
        self.optimiser.set_params(params);
    }
}

/// The graph stays, since a program for candle may go through it again.
fn gradients_of(loss: &Tensor) -> Result<GradStore> {
    let gradients = backward_retaining_graph(loss)?;
    check_reached_a_variable(&gradients)?;
    Ok(gradients)
}

/// The parameters with `gradients` that no optimiser holds, and that the caller could have given to one `made` then.
fn left_out(gradients: &GradStore, made: Time) -> Result<Vec<Var>> {
    let is_left_out =
        |status: &Status| !status.has_optimiser && status.parameter_since.is_some_and(|since| since < made);
    let parameters = gradients.get_ids().copied().filter_map(Status::of);
    parameters.filter(is_left_out).map(|status| Var::from_tensor(&status.variable)).collect()
}
