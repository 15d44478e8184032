//! The negative log-likelihood.

use candle_core::{Result, Tensor};

use super::criterion::Criterion;
use super::reduction::Reduction;
use super::targets::{Targets, class_dim};
use super::weights::Weights;
use crate::autograd::{Gradient, Op};
use crate::backend::{Choice, Kernel, Launch, filled, mul_into};
use crate::config::{Options, options};
use crate::formula::{Map, Real, mul_or_zero};
use crate::ops::IndexNames;
use crate::tensor::compute_dtype;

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
        const KERNEL: Kernel = Kernel::map::<Weighted, _, _, _>();
        let Self { weight, ignore_index, reduction } = self.clone().checked(NAME)?;
        let dim = class_dim(NAME, input, targets)?;
        let targets = Targets::new::<Self>(targets, input.dim(dim)?, input, &weight, ignore_index, reduction)?;
        let dtype = input.dtype();
        let choice = Choice { indices: targets.classes.clone(), dim, ignored: ignore_index };
        let picked = choice.pick(&input.detach())?;
        let weights = match &targets.weights {
            Some(weights) => weights.of_samples.clone(),
            None => filled(1.0, (), compute_dtype(dtype), input.device())?.broadcast_as(picked.shape())?,
        };
        let factor = [-targets.share];
        let weighted = move |values: &Tensor, dtype| {
            let launch = Launch::new(NAME, &KERNEL, &weights).options(&factor).read(values)?.read(&weights)?;
            launch.write(dtype).run().map(|[weighted]| weighted)
        };

        let loss = targets.combine(weighted(&picked, reduction.term_dtype(dtype))?, dtype)?;
        let shape = input.shape().clone();
        Op::new(NAME, &[input]).record(loss, move |grad| {
            let of_samples = weighted(&grad, compute_dtype(dtype))?.into_tensor();
            if let Some(correction) = &targets.correction {
                mul_into(&of_samples, correction)?;
            }
            let gradient = choice.place(&of_samples, &shape, dtype)?;
            Ok(vec![Some(Gradient::exclusive(gradient).into())])
        })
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
