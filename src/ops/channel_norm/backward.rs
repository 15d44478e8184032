//! The norm's backward pass: one pass for the sums, and one for the input's gradient.

use candle_core::{DType, Result, Tensor};

use super::formulas::{ByInput, ByParameters, Correction, SumGradients};
use super::sets::Sets;
use super::statistics::Moments;
use crate::autograd::{Gradient, Term, Terms};
use crate::backend::{Kernel, Launch, mul, sum_rows};
use crate::tensor::Order;

#[derive(Clone, Copy)]
pub enum Parameter {
    Weight,
    Bias,
}

pub struct Saved {
    pub sets: Sets,
    /// Not needed where the statistics are fixed and the parameters frozen.
    pub x: Option<Tensor>,
    pub moments: Moments,
    pub weight: Tensor,
    /// The slope of each channel, if the statistics don't depend on the input.
    pub fixed_scale: Option<Tensor>,
    pub centred: bool,
    pub eps: f64,
    pub input_needs_grad: bool,
    /// One entry for each of the op's parameters: its role and dtype if it needs a gradient.
    pub parameters: Vec<Option<(Parameter, DType)>>,
}

impl Saved {
    pub fn terms(&self, grad: Gradient) -> Result<Terms> {
        const SUM_GRADIENTS: Kernel = Kernel::rows::<SumGradients, _, _>();
        const BY_PARAMETERS: Kernel = Kernel::map::<ByParameters, _, _, _>();
        let Self { sets, moments, .. } = self;
        let by_input = match &self.fixed_scale {
            Some(scale) if self.input_needs_grad => {
                Some(Term::from(mul(&grad, &sets.broadcastable(scale)?, grad.dtype())?))
            }
            _ => None,
        };
        let mut terms = vec![by_input];
        let Some(x) = &self.x else { return Ok(terms) };

        let inputs = [x, &sets.broadcastable(&moments.shrink)?, &sets.broadcastable(&moments.centre)?, &grad];
        let [by_bias, along] = sets.sum_pixels(&SUM_GRADIENTS, &[], &inputs)?;
        let inputs = [&by_bias, &along, &moments.drift, &moments.inverse_std, &self.weight];
        let [by_weight, weighted @ ..] = sets.map::<3>(&BY_PARAMETERS, &[], &inputs)?;
        for wanted in &self.parameters {
            let sum = wanted.map(|(parameter, dtype)| match parameter {
                Parameter::Weight => sum_rows(&by_weight, 0, dtype),
                Parameter::Bias => sum_rows(&by_bias, 0, dtype),
            });
            terms.push(sum.transpose()?.map(Term::from));
        }
        if self.input_needs_grad && self.fixed_scale.is_none() {
            terms[0] = Some(self.by_input(x, grad, weighted)?);
        }
        Ok(terms)
    }

    fn by_input(&self, x: &Tensor, grad: Gradient, [total, along]: [Tensor; 2]) -> Result<Term> {
        const CORRECTION: Kernel = Kernel::map::<Correction, _, _, _>();
        const BY_INPUT: Kernel = Kernel::map::<ByInput, _, _, _>();
        let Self { sets, moments: Moments { shrink, centre, drift, inverse_std }, .. } = self;
        let inputs = [&sets.sum_groups(&total)?, &sets.sum_groups(&along)?, drift, inverse_std];
        let [slope, constant] = sets.map(&CORRECTION, &[sets.size() as f64, f64::from(self.centred)], &inputs)?;

        let before_grad = sets.all_broadcastable(&[shrink, centre])?;
        let after_grad = sets.all_broadcastable(&[&self.weight, &slope, &constant, inverse_std])?;
        let launch = Launch::new(sets.name, &BY_INPUT, x).read(x)?.read_all(&before_grad)?;
        let order = Order::of(x);
        if grad.is_exclusive() && order.holds(&grad) {
            let [] = launch.update(&grad)?.read_all(&after_grad)?.run()?;
            return Ok(grad.into());
        }
        let [by_input] = launch.read(&grad)?.read_all(&after_grad)?.write_in(order, x.dtype()).run()?;
        Ok(by_input.into())
    }
}
