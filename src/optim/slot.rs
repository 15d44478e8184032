//! One weight, and what an optimiser keeps for it.

use candle_core::{DType, Result, Tensor, bail};

use super::config::OptimizerConfig;
use super::groups::Assignment;
use super::method::{Common, Pending, State, Update, run_now};
use crate::backend::{cast, copy_integers, dense, filled, parallel_launches, run_together};
use crate::tensor::parameters::{self, Held, Holder};
use crate::tensor::{Backend, Fresh, check_float, compute_dtype, is_half, transfer};

pub const REMAINDER: &str = "remainder";
/// A weight with fewer elements is left to one thread, while the others take other weights.
const MIN_PARALLEL_ELEMENTS: usize = 1 << 15;
/// With fewer elements, starting a thread costs more than it saves.
const ELEMENTS_FOR_A_THREAD: usize = 1 << 19;

#[derive(Clone, Debug)]
pub struct Slot {
    /// Its path, where the optimiser has seen the model.
    pub name: Option<String>,
    pub weight: Held,
    pub assignment: Assignment,
    /// As its method lists them.
    pub state: Vec<Tensor>,
    pub remainder: Option<Tensor>,
    pub steps: u64,
}

impl Slot {
    /// With no state yet.
    pub fn new(name: Option<String>, weight: Tensor, assignment: Assignment) -> Self {
        if let Some(name) = &name {
            parameters::register_at(name, &weight);
        }
        Self {
            name,
            weight: Held::new(Holder::Optimiser, &weight),
            assignment,
            state: Vec::new(),
            remainder: None,
            steps: 0,
        }
    }

    /// Allocates, as zeros, any state that `config` calls for and the slot lacks.
    pub fn with_initial_state(mut self, config: &OptimizerConfig) -> Result<Self> {
        let method = config.method(self.assignment.group);
        let weight = &self.weight;
        check_float(method.name(), weight.dtype())?;
        if let Some(reason) = method.unsupported_shape(weight.dims()) {
            let name = self.name.as_deref().unwrap_or("a variable");
            bail!("{name} has shape {:?}, but {reason}", weight.dims())
        }
        let earlier = std::mem::take(&mut self.state);
        for (index, State { dims, dtype, .. }) in method.state(weight.dims()).into_iter().enumerate() {
            let dtype = dtype.unwrap_or(compute_dtype(weight.dtype()));
            self.state.push(match earlier.get(index) {
                Some(kept) if kept.dims() == dims && kept.dtype() == dtype => kept.clone(),
                _ if dtype.is_int() => Fresh::zeros(dims.into(), dtype, weight.device())?.into_tensor(),
                _ => filled(0.0, dims, dtype, weight.device())?,
            });
        }
        if is_half(weight.dtype()) && self.remainder.is_none() {
            self.remainder = Some(filled(0.0, weight.shape(), DType::F32, weight.device())?);
        }
        Ok(self)
    }

    /// Takes a copy of the state of the same parameter, from before a cast or a move.
    pub fn copy_state_from(&mut self, earlier: &Self) -> Result<()> {
        // Metal has no f64, so narrow before the transfer, and widen after it.
        let dtype = compute_dtype(self.weight.dtype());
        let copy = |tensor: &Tensor| -> Result<Tensor> {
            if tensor.dtype().is_int() {
                return copy_integers(&transfer(tensor, self.weight.device())?);
            }
            let narrower = if dtype == DType::F64 { tensor.clone() } else { dense(tensor, dtype)? };
            Ok(cast(&transfer(&narrower, self.weight.device())?, dtype)?.into_tensor())
        };
        let remainder = earlier.remainder.as_ref().filter(|_| earlier.weight.dtype() == self.weight.dtype());
        self.remainder = remainder.map(copy).transpose()?;
        self.state = earlier.state.iter().map(copy).collect::<Result<_>>()?;
        self.steps = earlier.steps;
        Ok(())
    }

    pub fn fits(&self, gradient: &Tensor) -> bool {
        let weight = &self.weight;
        gradient.shape() == weight.shape()
            && gradient.device().same_device(weight.device())
            && [weight.dtype(), compute_dtype(weight.dtype())].contains(&gradient.dtype())
    }

    /// The caller counts the step.
    fn step<'a>(&'a self, gradient: &'a Tensor, config: &OptimizerConfig, rates: &[f64]) -> Result<Pending<'a>> {
        let method = config.method(self.assignment.group);
        let common = method.common();
        let weight_decay = if self.assignment.decays { common.weight_decay } else { 0.0 };
        method.step(Update {
            name: method.name(),
            common: Common { lr: rates[self.assignment.group], weight_decay, ..common },
            gradient,
            weight: &self.weight,
            state: &self.state,
            remainder: self.remainder.as_ref(),
            count: self.steps.saturating_add(1),
        })
    }

    fn is_small_and_on_cpu(&self) -> bool {
        self.weight.elem_count() < MIN_PARALLEL_ELEMENTS && !Backend::of(self.weight.device()).is_gpu()
    }
}

/// Steps each slot for which `with_gradients` has an index and a gradient. No gradient may lie in a weight's storage.
pub fn step_all(
    slots: &mut [Slot],
    with_gradients: &[(usize, &Tensor)],
    config: &OptimizerConfig,
    rates: &[f64],
) -> Result<()> {
    let (small, large): (Vec<_>, Vec<_>) =
        with_gradients.iter().copied().partition(|(index, _)| slots[*index].is_small_and_on_cpu());
    let pending = large.iter().filter_map(|&(index, gradient)| slots[index].step(gradient, config, rates).transpose());
    run_together(pending.collect::<Result<_>>()?)?;

    let elements: usize = small.iter().map(|(_, gradient)| gradient.elem_count()).sum();
    parallel_launches(small.len(), elements / ELEMENTS_FOR_A_THREAD, &|task| {
        let (index, gradient) = small[task];
        slots[index].step(gradient, config, rates).and_then(run_now)
    })?;
    for &(index, _) in with_gradients {
        parameters::mark_trained(&slots[index].weight);
        slots[index].steps = slots[index].steps.saturating_add(1);
    }
    Ok(())
}
