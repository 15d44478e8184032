//! Optimisers, which update each weight in place and in one pass.
//!
//! As in candle-nn, a variable that isn't given to one is simply not trained, where [`crate::optim`] would name it. A
//! loss that reaches none of its variables is an error, and so is a gradient that isn't finite.

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var};
pub use candle_nn::{Optimizer, ParamsAdamW};

use crate::optim::{self, AnyOptimizer, OptimizerConfig, SGDOptions};

/// Gradient descent, with no momentum.
#[derive(Debug)]
pub struct SGD {
    variables: Vec<Var>,
    learning_rate: f64,
    /// A `push` can't fail, so after one it is made again at the next step.
    optimiser: Option<AnyOptimizer>,
}

impl Optimizer for SGD {
    type Config = f64;

    fn new(mut variables: Vec<Var>, learning_rate: f64) -> Result<Self> {
        variables.retain(|variable| variable.dtype().is_float());
        let mut sgd = Self { variables, learning_rate, optimiser: None };
        sgd.optimiser()?;
        Ok(sgd)
    }

    fn step(&mut self, gradients: &GradStore) -> Result<()> {
        self.optimiser()?.step(gradients)
    }

    fn backward_step(&mut self, loss: &Tensor) -> Result<()> {
        self.optimiser()?.backward_step(loss)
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
        self.optimiser = None;
    }

    fn optimiser(&mut self) -> Result<&mut AnyOptimizer> {
        let mut optimiser = match self.optimiser.take() {
            Some(optimiser) => optimiser,
            None => AnyOptimizer::new(self.variables.clone(), OptimizerConfig::new(SGDOptions::default()))?,
        };
        optimiser.ignores_others = true;
        optimiser.set_learning_rate(self.learning_rate);
        Ok(self.optimiser.insert(optimiser))
    }
}

/// Adam with decoupled weight decay. [`optim::AdamW`] also saves its state.
#[derive(Debug)]
pub struct AdamW {
    optimiser: optim::AdamW,
}

impl Optimizer for AdamW {
    type Config = ParamsAdamW;

    fn new(variables: Vec<Var>, params: ParamsAdamW) -> Result<Self> {
        let mut optimiser = optim::AdamW::new(variables, params)?;
        optimiser.base.ignores_others = true;
        Ok(Self { optimiser })
    }

    fn step(&mut self, gradients: &GradStore) -> Result<()> {
        self.optimiser.step(gradients)
    }

    fn backward_step(&mut self, loss: &Tensor) -> Result<()> {
        self.optimiser.backward_step(loss)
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
