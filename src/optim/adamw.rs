//! AdamW with candle-nn's parameters, for a list of variables.

use std::path::Path;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var, bail};
use candle_nn::{Optimizer, ParamsAdamW};

use super::adam::AdamWOptions;
use super::base::AnyOptimizer;
use super::config::{Algorithm, OptimizerConfig};
use super::state_file::Saved;
use crate::checkpoint::file_error;
use crate::tree::Layer;

/// PyTorch's AdamW, in the place of candle-nn's. It is an [`AnyOptimizer`] with no groups.
#[derive(Debug)]
pub struct AdamW {
    pub(crate) base: AnyOptimizer,
    params: ParamsAdamW,
}

fn config_of(&ParamsAdamW { lr, beta1, beta2, eps, weight_decay }: &ParamsAdamW) -> OptimizerConfig {
    OptimizerConfig::new(AdamWOptions::default().lr(lr).betas([beta1, beta2]).eps(eps).weight_decay(weight_decay))
}

/// `None` if candle-nn's parameters can't express `config`.
fn params_of(config: &OptimizerConfig) -> Option<ParamsAdamW> {
    let Algorithm::AdamW(AdamWOptions { lr, betas: [beta1, beta2], eps, weight_decay, .. }) = config.algorithm else {
        return None;
    };
    let params = ParamsAdamW { lr, beta1, beta2, eps, weight_decay };
    if config_of(&params) == *config { Some(params) } else { None }
}

impl Optimizer for AdamW {
    type Config = ParamsAdamW;

    /// A variable that is given twice is updated once, and one that is not a float is left out.
    fn new(variables: Vec<Var>, params: ParamsAdamW) -> Result<Self> {
        for (name, value) in [("beta1", params.beta1), ("beta2", params.beta2)] {
            if !(0.0..1.0).contains(&value) {
                bail!("AdamW: {name} must be at least 0 and less than 1, but is {value}")
            }
        }
        Ok(Self { base: AnyOptimizer::new(variables, config_of(&params))?, params })
    }

    fn step(&mut self, gradients: &GradStore) -> Result<()> {
        self.base.step(gradients)
    }

    /// A loss that depends on none of the variables is an error, since nothing would be learnt.
    fn backward_step(&mut self, loss: &Tensor) -> Result<()> {
        self.base.backward_step(loss)
    }

    fn learning_rate(&self) -> f64 {
        self.params.lr
    }

    fn set_learning_rate(&mut self, lr: f64) {
        self.set_params(ParamsAdamW { lr, ..self.params });
    }
}

impl AdamW {
    /// An optimiser with this learning rate and PyTorch's other defaults.
    pub fn new_lr(variables: Vec<Var>, lr: f64) -> Result<Self> {
        Self::new(variables, ParamsAdamW { lr, ..ParamsAdamW::default() })
    }

    /// See [`AnyOptimizer::ignore`].
    pub fn ignore(&mut self, variables: impl IntoIterator<Item = Var>) {
        self.base.ignore(variables);
    }

    /// The hyperparameters.
    pub fn params(&self) -> &ParamsAdamW {
        &self.params
    }

    /// Replaces the hyperparameters. The next step checks them.
    pub fn set_params(&mut self, params: ParamsAdamW) {
        self.base.config = config_of(&params);
        self.base.rates = vec![params.lr];
        self.params = params;
    }

    /// Saves the moments, step counts and hyperparameters as safetensors, under the names that `model` gives its
    /// parameters. The old file stays whole on failure.
    pub fn save(&self, model: &dyn Layer, path: impl AsRef<Path>) -> Result<()> {
        self.base.save(model, path)
    }

    /// Restores all that [`save`](Self::save) wrote, as [`AnyOptimizer::load`] does. Load the model first.
    pub fn load(&mut self, model: &dyn Layer, path: impl AsRef<Path>) -> Result<()> {
        self.load_by(path.as_ref(), model, AnyOptimizer::restore_paired)
    }

    /// [`load`](Self::load), for weights that deliberately differ from the saved ones, such as an average of several
    /// checkpoints.
    pub fn load_unpaired(&mut self, model: &dyn Layer, path: impl AsRef<Path>) -> Result<()> {
        self.load_by(path.as_ref(), model, AnyOptimizer::restore)
    }

    fn load_by(
        &mut self,
        path: &Path,
        model: &dyn Layer,
        restore: fn(&mut AnyOptimizer, &dyn Layer, Saved) -> Result<()>,
    ) -> Result<()> {
        let saved = Saved::open(path)?;
        let Some(params) = params_of(saved.config()) else {
            let cause = "the file holds no AdamW state, or has options that need an `AnyOptimizer`";
            return Err(file_error(saved.path(), cause));
        };
        restore(&mut self.base, model, saved)?;
        self.set_params(ParamsAdamW { lr: self.base.learning_rate(), ..params });
        Ok(())
    }
}
