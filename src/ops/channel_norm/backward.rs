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

pub struct Kept {
    pub sets: Sets,
    /// Not needed where the statistics are fixed and the parameters frozen.
    pub x: Option<Tensor>,
    pub moments: Moments,
    pub weight: Tensor,
    /// The slope of each channel, if the statistics don't depend on the input.
    pub fixed_scale: Option<Tensor>,
    pub centred: bool,
    pub wants_input: bool,
    /// For each of the op's parameters that wants a gradient: which it is, and its dtype.
    pub parameters: Vec<Option<(Parameter, DType)>>,
}

impl Kept {
    pub fn terms(&self, grad: Gradient) -> Result<Terms> {
        const SUM_GRADIENTS: Kernel = Kernel::rows::<SumGradients, _, _>();
        const BY_PARAMETERS: Kernel = Kernel::map::<ByParameters, _, _, _>();
        let Self { sets, moments, .. } = self;
        let by_fixed_scale = |scale| Result::Ok(Term::from(mul(&grad, &sets.spread(scale)?, grad.dtype())?));
        let by_input = self.fixed_scale.as_ref().filter(|_| self.wants_input).map(by_fixed_scale).transpose()?;
        let mut terms = vec![by_input];
        let Some(x) = &self.x else { return Ok(terms) };

        let inputs = [x, &sets.spread(&moments.shrink)?, &sets.spread(&moments.centre)?, &grad];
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
        if self.wants_input && self.fixed_scale.is_none() {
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

        let of_channels =
            [shrink, centre, &self.weight, &slope, &constant, inverse_std].map(|values| sets.spread(values));
        let of_channels: Vec<Tensor> = of_channels.into_iter().collect::<Result<_>>()?;
        let (before, after) = of_channels.split_at(2);
        let launch = before.iter().try_fold(Launch::new(sets.name, &BY_INPUT, x).read(x)?, Launch::read)?;
        let order = Order::of(x);
        if grad.is_exclusive() && order.holds(&grad) {
            let [] = after.iter().try_fold(launch.update(&grad)?, Launch::read)?.run()?;
            return Ok(grad.into());
        }
        let [by_input] = after.iter().try_fold(launch.read(&grad)?, Launch::read)?.write_in(order, x.dtype()).run()?;
        Ok(by_input.into())
    }
}
