//! The negative log-likelihood.

use candle_core::{DType, Result, Shape, Tensor};

use super::criterion::Criterion;
use super::reduction::Reduction;
use super::targets::{Targets, class_dim, class_places};
use super::weights::Weights;
use crate::autograd::Op;
use crate::backend::{Kernel, Launch, Places, dense, filled, mul_into};
use crate::config::{Options, options};
use crate::formula::{Map, Real, mul_or_zero};
use crate::ops::{IndexNames, LinearMap, backward_of};
use crate::tensor::{Fresh, compute_dtype};

const NAME: &str = "nll_loss";

options! {
    /// The options of [`nll_loss_with`].
    NLLOptions {
        /// One for each class. The mean then divides by the sum of the targets' weights.
        weight: Option<Weights> as impl Into<Weights> => Some = None,
        /// A target that adds nothing to the loss, its gradient or the count of samples.
        ignore_index: i64 = -100,
        /// How the samples' losses are combined.
        reduction: Reduction = Reduction::Mean,
    }
    check { reduction.check_plain()?; }
}

/// The mean of `−input[target]`, for log-probabilities and class indices. They have the shapes, and the checks, of
/// [`cross_entropy_with`](super::cross_entropy_with).
pub fn nll_loss(input: &Tensor, targets: &Tensor) -> Result<Tensor> {
    nll_loss_with(input, targets, NLLOptions::default())
}

/// [`nll_loss`], with options.
pub fn nll_loss_with(input: &Tensor, targets: &Tensor, options: NLLOptions) -> Result<Tensor> {
    options.loss(input, targets)
}

impl IndexNames for NLLOptions {
    const OP: &'static str = NAME;
    const INDEX: &'static str = "target";
    const CHOICES: &'static str = "classes";
}

impl Criterion for NLLOptions {
    fn loss(&self, input: &Tensor, targets: &Tensor) -> Result<Tensor> {
        let Self { weight, ignore_index, reduction } = self.clone().checked(NAME)?;
        let dim = class_dim(NAME, input, targets)?;
        let targets = Targets::new::<Self>(targets, input.dim(dim)?, input, &weight, ignore_index, reduction)?;
        let weights = match &targets.weights {
            Some(weights) => weights.of_samples.clone(),
            None => {
                filled(1.0, (), compute_dtype(input.dtype()), input.device())?.broadcast_as(targets.classes.shape())?
            }
        };
        let mut op = Op::new(NAME, &[input])?;
        let places = class_places(NAME, &op.save(&targets.classes), dim, ignore_index)?;
        let likelihood = Likelihood { targets, places, weights, shape: input.shape().clone(), dtype: input.dtype() };
        op.record(likelihood.loss(&input.detach())?, backward_of(NAME, likelihood))
    }
}

/// The loss for some targets, which is linear in the input.
struct Likelihood {
    targets: Targets,
    places: Places,
    /// One for each sample.
    weights: Tensor,
    /// The input's.
    shape: Shape,
    dtype: DType,
}

impl Likelihood {
    fn loss(&self, input: &Tensor) -> Result<Fresh> {
        let picked = self.places.read(input)?.with_shape(self.weights.shape()).into_tensor();
        let losses = self.weighted(&picked, self.targets.reduction.result_dtype(input.dtype()))?;
        self.targets.combine(losses)
    }

    fn weighted(&self, values: &Tensor, dtype: DType) -> Result<Fresh> {
        const KERNEL: Kernel = Kernel::map::<Weighted, _, _, _>();
        let launch = Launch::new(NAME, &KERNEL, &self.weights).options(&[-self.targets.share]);
        let [weighted] = launch.read(values)?.read(&self.weights)?.write(dtype).run()?;
        Ok(weighted)
    }
}

impl LinearMap for Likelihood {
    fn apply(&self, input: &Tensor) -> Result<Tensor> {
        self.loss(input).map(Fresh::into_tensor)
    }

    fn apply_transposed(&self, grad: &Tensor) -> Result<Tensor> {
        let of_samples = self.weighted(grad, compute_dtype(grad.dtype()))?.into_tensor();
        if let Some(correction) = &self.targets.correction {
            mul_into(&of_samples, correction)?;
        }
        let values = dense(&of_samples, self.dtype)?.reshape(self.places.ids.shape())?;
        self.places.replace(None, &self.shape, &values).map(Fresh::into_tensor)
    }
}

struct Weighted;

impl Map<2, 1, 1> for Weighted {
    #[inline(always)]
    fn apply<R: Real>([value, weight]: [R; 2], [factor]: [R; 1]) -> [R; 1] {
        // Adding zero turns −0 into 0.
        [mul_or_zero(value, weight * factor) + 0.0]
    }
}
