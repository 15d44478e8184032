//! The steps of L-BFGS.

use std::path::Path;

use candle_core::{Result, Tensor, Var, bail};
use candle_nn::Optimizer;

use super::file;
use super::history::History;
use super::line_search::{Point, Search};
use super::options::LBFGSOptions;
use super::vector::{dot, moved, norm};
use crate::autograd::{backward_retaining_graph, with_recording};
use crate::backend::collective::pack;
use crate::backend::{dense, filled};
use crate::config::Options;
use crate::ops::{mul, read_scalars};
use crate::optim::base::AnyOptimizer;
use crate::optim::config::OptimizerConfig;
use crate::optim::sgd::SGDOptions;
use crate::tensor::{Time, assign, common_compute_dtype, parameters};
use crate::tree::Layer;

const NAME: &str = "LBFGS";

/// PyTorch's `LBFGS`, for a loss over all the data that is the same whenever the weights are.
///
/// A step evaluates the loss many times, so it takes a closure, and is no `Optimizer`. The weights must be on one device.
///
/// ```
/// use candle_core::{Device, Var};
/// use candle_layers::functional as f;
/// use candle_layers::optim::{LBFGS, LBFGSOptions, LineSearch};
///
/// let x = Var::new(&[0f64, 0.0], &Device::Cpu)?;
/// let mut optimiser = LBFGS::new(vec![x.clone()], LBFGSOptions::default().line_search_fn(LineSearch::StrongWolfe))?;
/// optimiser.step(|| f::sum_all(&f::sqr(&f::sub(&x, 3.0)?)?))?;
/// assert!(x.to_vec1::<f64>()?.iter().all(|value| (value - 3.0).abs() < 1e-6));
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Debug)]
pub struct LBFGS {
    options: LBFGSOptions,
    /// It never steps. It holds the weights, and knows whether the model still does.
    holder: AnyOptimizer,
    history: History,
}

/// The loss and its gradient at some weights. With `maximize`, both are negated.
struct Evaluation {
    loss: f64,
    gradient: Tensor,
}

impl LBFGS {
    /// An optimiser of `variables`. One that is given twice counts once.
    pub fn new(variables: Vec<Var>, options: LBFGSOptions) -> Result<Self> {
        let options = options.checked(NAME)?;
        let holder = AnyOptimizer::new(variables, OptimizerConfig::new(SGDOptions::default()))?;
        let optimiser = Self { options, holder, history: History::default() };
        if optimiser.weights().all(|weight| weight.elem_count() == 0) {
            bail!("{NAME}: there is nothing to train")
        }
        Ok(optimiser)
    }

    /// The options.
    pub fn options(&self) -> &LBFGSOptions {
        &self.options
    }

    /// Changes `lr`. The next step checks it.
    pub fn set_learning_rate(&mut self, lr: f64) {
        self.options.lr = lr;
    }

    /// See [`AnyOptimizer::ignore`].
    pub fn ignore(&mut self, variables: impl IntoIterator<Item = Var>) {
        self.holder.ignore(variables);
    }

    /// Takes up to `max_iter` iterations, and gives the loss before them. `loss` runs the forward pass alone.
    ///
    /// If it fails, or is not finite where no line search can turn back, the weights and the history stay as they were.
    pub fn step(&mut self, mut loss: impl FnMut() -> Result<Tensor>) -> Result<f64> {
        self.step_by(&mut loss)
    }

    /// Saves the options and the history as safetensors. The old file stays whole on failure.
    pub fn save(&self, model: &dyn Layer, path: impl AsRef<Path>) -> Result<()> {
        file::save(path.as_ref(), self.options, &self.history, &self.holder, model)
    }

    /// Restores all that [`save`](Self::save) wrote. Load the model first: it must have the weights that it had then.
    pub fn load(&mut self, model: &dyn Layer, path: impl AsRef<Path>) -> Result<()> {
        (self.options, self.history) = file::load(path.as_ref(), &self.position()?, &self.holder, model)?;
        Ok(())
    }

    fn step_by(&mut self, loss: &mut dyn FnMut() -> Result<Tensor>) -> Result<f64> {
        self.options.checked(NAME)?;
        let start = self.position()?;
        let earlier = self.history.clone();
        let outcome = self.iterate(start.clone(), loss);
        if outcome.is_err() {
            self.history = earlier;
            self.move_to(&start)?;
        }
        outcome
    }

    fn iterate(&mut self, mut position: Tensor, loss: &mut dyn FnMut() -> Result<Tensor>) -> Result<f64> {
        let LBFGSOptions { lr, max_iter, tolerance_grad, tolerance_change, history_size, .. } = self.options;
        let max_eval = self.options.max_eval.unwrap_or(max_iter.saturating_add(max_iter / 4));
        let mut here = self.evaluate(loss)?.finite()?;
        let first_loss = self.sign() * here.loss;
        let mut evaluations = 1;

        for iteration in 1..=max_iter {
            if norm(&here.gradient, f64::INFINITY)? <= tolerance_grad {
                break;
            }
            // The first direction is the gradient, whose size says nothing of how far to go.
            let mut distance =
                if self.history.latest.is_some() { lr } else { lr / norm(&here.gradient, 1.0)?.max(1.0) };
            self.history.learn(&here.gradient, history_size)?;
            let direction = self.history.direction(&here.gradient)?;
            let slope = dot(&here.gradient, &direction)?;
            let direction_size = norm(&direction, f64::INFINITY)?;
            if slope > -tolerance_change {
                self.history.latest = Some([mul(&direction, 0.0)?, here.gradient]);
                break;
            }

            let mut found = None;
            if self.options.line_search_fn.is_some() {
                let spare_trials = max_eval.saturating_sub(evaluations);
                let start = Point { distance: 0.0, loss: here.loss, slope, gradient: here.gradient.clone() };
                let evaluate = &mut |distance| {
                    evaluations += 1;
                    self.move_to(&moved(&position, distance, &direction)?)?;
                    self.evaluate(loss)?.along(&direction, distance)
                };
                let point = Search { start, direction_size, spare_trials, evaluate }.run(distance)?;
                distance = point.distance;
                found = Some(Evaluation { loss: point.loss, gradient: point.gradient });
            }
            position = moved(&position, distance, &direction)?;
            self.move_to(&position)?;
            self.history.latest = Some([mul(&direction, distance)?, here.gradient]);
            if iteration == max_iter {
                break;
            }

            let earlier_loss = here.loss;
            here = match found {
                Some(by_the_search) => by_the_search,
                None => {
                    evaluations += 1;
                    self.evaluate(loss)?.finite()?
                }
            };
            let has_settled =
                distance * direction_size <= tolerance_change || (here.loss - earlier_loss).abs() < tolerance_change;
            if has_settled || evaluations >= max_eval {
                break;
            }
        }
        Ok(first_loss)
    }

    fn sign(&self) -> f64 {
        if self.options.maximize { -1.0 } else { 1.0 }
    }

    fn weights(&self) -> impl Iterator<Item = &Tensor> {
        self.holder.slots.iter().map(|slot| &*slot.weight)
    }

    /// All the weights as one vector, in f32 or f64.
    fn position(&self) -> Result<Tensor> {
        pack(&Vec::from_iter(self.weights().map(Tensor::detach)), 1.0, common_compute_dtype(self.weights()))
    }

    fn move_to(&self, position: &Tensor) -> Result<()> {
        let mut start = 0;
        for weight in self.weights() {
            assign(weight, &dense(&position.narrow(0, start, weight.elem_count())?, weight.dtype())?)?;
            parameters::mark_trained(weight);
            start += weight.elem_count();
        }
        Ok(())
    }

    fn evaluate(&mut self, loss: &mut dyn FnMut() -> Result<Tensor>) -> Result<Evaluation> {
        let loss = with_recording(true, loss)?;
        let [value] = read_scalars([&loss])?;
        let gradients = backward_retaining_graph(&loss)?;
        self.holder.check_matches_model(NAME, &gradients, Some(Time::of(&loss)))?;
        if !self.holder.is_reached_by(&gradients) {
            bail!("{NAME}: no gradient reached any of its variables")
        }
        let gradient_of = |weight: &Tensor| match gradients.get(weight) {
            Some(gradient) => Ok(gradient.detach()),
            None => filled(0.0, weight.shape(), weight.dtype(), weight.device()),
        };
        let parts: Vec<Tensor> = self.weights().map(gradient_of).collect::<Result<_>>()?;
        let gradient = pack(&parts, self.sign(), common_compute_dtype(self.weights()))?;
        Ok(Evaluation { loss: self.sign() * value, gradient })
    }
}

impl Evaluation {
    fn finite(self) -> Result<Self> {
        if !self.loss.is_finite() || !norm(&self.gradient, f64::INFINITY)?.is_finite() {
            bail!(
                "{NAME}: the loss or its gradient holds NaN or infinity, so no step was taken; a line search may help"
            )
        }
        Ok(self)
    }

    fn along(self, direction: &Tensor, distance: f64) -> Result<Point> {
        let slope = dot(&self.gradient, direction)?;
        let loss = if self.loss.is_finite() && slope.is_finite() { self.loss } else { f64::INFINITY };
        Ok(Point { distance, loss, slope, gradient: self.gradient })
    }
}
