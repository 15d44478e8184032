//! The negative log-likelihoods of a Poisson and of a normal distribution.

use std::f64::consts::TAU;

use candle_core::op::CmpOp;
use candle_core::{DType, Result, Tensor, bail};

use super::criterion::{AnyCriterion, Criterion, named};
use super::pointwise::check_pair;
use super::reduction::Reduction;
use crate::config::{Options, options, require};
use crate::ops::{
    Argument, Check, add, affine, clamp, compare, div, exp, log, masked_fill, mul, sqr, sub, sum_all, to_dtype,
    unsqueeze, widen,
};
use crate::tensor::{check_same_device, check_same_dtype};

const GAUSSIAN: &str = "gaussian_nll_loss";

options! {
    /// The options of [`poisson_nll_loss_with`].
    PoissonNLLOptions {
        /// Whether the input is the rate's logarithm, and not the rate.
        log_input: bool = true,
        /// Whether to add Stirling's approximation of `ln target!`.
        full: bool = false,
        /// What is added to a rate before its logarithm is taken.
        eps: f64 = 1e-8,
        /// How the elements' losses are combined.
        reduction: Reduction = Reduction::Mean,
    }
    check { reduction.check_plain()?; }
}

options! {
    /// The options of [`gaussian_nll_loss_with`].
    GaussianNLLOptions {
        /// Whether to add the constant `ln(2π) / 2`.
        full: bool = false,
        /// The least that a variance counts as. One that is less still gets its gradient.
        eps: f64 = 1e-6,
        /// How the elements' losses are combined.
        reduction: Reduction = Reduction::Mean,
    }
    check {
        require!(eps >= 0.0, eps, "at least 0");
        reduction.check_plain()?;
    }
}

/// The mean of `eˣ − t·x`, for log-rates `x` and counts `t` of the same shape and dtype.
pub fn poisson_nll_loss(input: &Tensor, target: &Tensor) -> Result<Tensor> {
    poisson_nll_loss_with(input, target, PoissonNLLOptions::default())
}

/// [`poisson_nll_loss`], with options.
pub fn poisson_nll_loss_with(input: &Tensor, target: &Tensor, options: PoissonNLLOptions) -> Result<Tensor> {
    options.loss(input, target)
}

/// The mean of `(ln var + (input − target)² / var) / 2`.
///
/// `var` broadcasts to the input's shape, or has that shape without its last size. A negative one is an error, and the
/// host waits for a GPU to find one, except within [`defer_checks`](crate::defer_checks).
pub fn gaussian_nll_loss(input: &Tensor, target: &Tensor, var: &Tensor) -> Result<Tensor> {
    gaussian_nll_loss_with(input, target, var, GaussianNLLOptions::default())
}

/// [`gaussian_nll_loss`], with options.
pub fn gaussian_nll_loss_with(
    input: &Tensor,
    target: &Tensor,
    var: &Tensor,
    options: GaussianNLLOptions,
) -> Result<Tensor> {
    let GaussianNLLOptions { full, eps, reduction } = options.checked(GAUSSIAN)?;
    check_pair(GAUSSIAN, input, target)?;
    let var = checked_variance(input, var)?;
    let raised = add(&var, clamp(&affine(&var.detach(), -1.0, eps)?, 0.0, f64::INFINITY)?)?;
    let squares = sqr(&sub(&widen(GAUSSIAN, input)?, widen(GAUSSIAN, target)?)?)?;
    let constant = if full { 0.5 * libm::log(TAU) } else { 0.0 };
    reduction.apply(&affine(&add(&div(&squares, &raised)?, log(&raised)?)?, 0.5, constant)?, input.dtype())
}

/// `var` in f32 or f64, in a shape that broadcasts to the input's.
fn checked_variance(input: &Tensor, var: &Tensor) -> Result<Tensor> {
    check_same_dtype(GAUSSIAN, ("input", input), ("var", var))?;
    check_same_device(GAUSSIAN, ("input", input), ("var", var))?;
    let mut wide = widen(GAUSSIAN, var)?;
    if input.dims().split_last().is_some_and(|(_, others)| others == var.dims()) {
        wide = unsqueeze(&wide, var.rank())?;
    }
    if ![0, input.rank()].contains(&wide.rank()) || wide.layout().broadcast_as(input.shape()).is_err() {
        bail!("{GAUSSIAN}: a var of shape {:?} doesn't fit an input of shape {:?}", var.dims(), input.dims())
    }
    let negatives = sum_all(&to_dtype(&compare(&wide, Argument::Number(0.0), CmpOp::Lt)?, DType::F32)?)?;
    let describe = |_, [count, _]: [f64; 2]| format!("{GAUSSIAN}: var is negative at {count} places");
    Check { op: GAUSSIAN, limit: 0, describe }.refuse_any(&negatives).map(|()| wide)
}

impl Criterion for PoissonNLLOptions {
    fn loss(&self, input: &Tensor, target: &Tensor) -> Result<Tensor> {
        const NAME: &str = "poisson_nll_loss";
        let Self { log_input, full, eps, reduction } = self.clone().checked(NAME)?;
        check_pair(NAME, input, target)?;
        let (x, counts) = (widen(NAME, input)?, widen(NAME, target)?);
        let (rates, log_rates) = if log_input { (exp(&x)?, x) } else { (x.clone(), log(&add(&x, eps)?)?) };
        let mut losses = sub(&rates, mul(&counts, log_rates)?)?;
        if full {
            losses = add(&losses, stirling(&counts)?)?;
        }
        reduction.apply(&losses, input.dtype())
    }
}

/// `n·ln n − n + ln(2πn) / 2`, and 0 up to an `n` of 1.
fn stirling(counts: &Tensor) -> Result<Tensor> {
    let is_small = compare(counts, Argument::Number(1.0), CmpOp::Le)?;
    let n = masked_fill(counts, &is_small, 1.0)?;
    let approximation = add(&mul(&add(&n, 0.5)?, log(&n)?)?, affine(&n, -1.0, 0.5 * libm::log(TAU))?)?;
    masked_fill(&approximation, &is_small, 0.0)
}

impl AnyCriterion for GaussianNLLOptions {
    fn loss_of(&self, tensors: &[&Tensor]) -> Result<Tensor> {
        let [input, target, var] = named(["input", "target", "var"], tensors)?;
        gaussian_nll_loss_with(input, target, var, self.clone())
    }
}
