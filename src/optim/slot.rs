//! One weight, and what an optimiser keeps for it.

use candle_core::{DType, Result, Tensor, bail};

use super::config::OptimizerConfig;
use super::groups::Place;
use super::method::{Common, Update};
use crate::backend::{cast, dense, filled, side_by_side};
use crate::tensor::{Backend, check_float, compute_dtype, is_half, transfer};

pub const REMAINDER: &str = "remainder";
/// A weight with fewer elements is left to one thread, while the others take other weights.
const SHARED_OUT_FROM: usize = 1 << 15;
/// Fewer would not repay starting one.
const ELEMENTS_FOR_A_THREAD: usize = 1 << 19;

#[derive(Clone, Debug)]
pub struct Slot {
    /// Its path, where the optimiser has seen the model.
    pub name: Option<String>,
    pub weight: Tensor,
    pub place: Place,
    /// In the order of its method's `state_names`, in f32 or f64.
    pub state: Vec<Tensor>,
    pub remainder: Option<Tensor>,
    pub steps: u64,
}

impl Slot {
    /// With no state yet.
    pub fn new(name: Option<String>, weight: Tensor, place: Place) -> Self {
        Self { name, weight, place, state: Vec::new(), remainder: None, steps: 0 }
    }

    /// With all the state that `config` calls for. What it lacks starts at zero.
    pub fn equipped(mut self, config: &OptimizerConfig) -> Result<Self> {
        let method = config.method(self.place.group);
        let weight = &self.weight;
        check_float(method.name(), weight.dtype())?;
        if let Some(objection) = method.objection(weight.dims()) {
            let name = self.name.as_deref().unwrap_or("a variable");
            bail!("{name} has shape {:?}, but {objection}", weight.dims())
        }
        let zeros = || filled(0.0, weight.shape(), compute_dtype(weight.dtype()), weight.device());
        self.state.truncate(method.state_names().len());
        while self.state.len() < method.state_names().len() {
            self.state.push(zeros()?);
        }
        if is_half(weight.dtype()) && self.remainder.is_none() {
            self.remainder = Some(zeros()?);
        }
        Ok(self)
    }

    /// Takes a copy of the state of the same parameter, from before a cast or a move.
    pub fn take_over(&mut self, earlier: &Self) -> Result<()> {
        // Metal has no f64, so that is only ever on the other side of the move.
        let dtype = compute_dtype(self.weight.dtype());
        let copy = |tensor: &Tensor| -> Result<Tensor> {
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
    fn step(&self, gradient: &Tensor, config: &OptimizerConfig, rates: &[f64]) -> Result<()> {
        let method = config.method(self.place.group);
        let common = method.common();
        let weight_decay = if self.place.decays { common.weight_decay } else { 0.0 };
        method.step(Update {
            name: method.name(),
            common: Common { lr: rates[self.place.group], weight_decay, ..common },
            gradient,
            weight: &self.weight,
            state: &self.state,
            remainder: self.remainder.as_ref(),
            count: self.steps.saturating_add(1),
        })
    }

    fn is_small_and_on_cpu(&self) -> bool {
        self.weight.elem_count() < SHARED_OUT_FROM && !Backend::of(self.weight.device()).is_gpu()
    }
}

/// Steps each slot for which `due` has an index and a gradient. No gradient may lie in a weight's storage.
pub fn step_all(slots: &mut [Slot], due: &[(usize, &Tensor)], config: &OptimizerConfig, rates: &[f64]) -> Result<()> {
    let step = |&(index, gradient): &(usize, &Tensor)| slots[index].step(gradient, config, rates);
    let (small, large): (Vec<_>, Vec<_>) = due.iter().partition(|(index, _)| slots[*index].is_small_and_on_cpu());
    large.iter().try_for_each(step)?;
    let elements: usize = small.iter().map(|(_, gradient)| gradient.elem_count()).sum();
    side_by_side(small.len(), elements / ELEMENTS_FOR_A_THREAD, &|task| step(&small[task]))?;
    for &(index, _) in due {
        slots[index].steps = slots[index].steps.saturating_add(1);
    }
    Ok(())
}
