//! What every optimiser shares: its weights, their state, and the checks before a step.

use std::collections::HashSet;
use std::path::Path;

use candle_core::backprop::GradStore;
use candle_core::{Error, Result, Tensor, TensorId, Var, bail};
use candle_nn::Optimizer;
use rustc_hash::FxHashSet;

use super::config::OptimizerConfig;
use super::finite::check_gradients;
use super::groups::Assignment;
use super::mismatch::{VarMaps, check_all_held, check_slots};
use super::schedule::Schedule;
use super::slot::{Slot, step_all};
use super::state_file::{self, Saved, named};
use crate::autograd::backward_retaining_graph;
use crate::config::Setting;
use crate::ops::StepChecks;
use crate::tensor::parameters::{self, Held, Holder, describe};
use crate::tensor::{Time, storage_address};
use crate::tree::Layer;

/// Any optimiser, from [`OptimizerConfig::build`]. It updates each weight in place, in one pass.
///
/// - Half-precision weights have their state in f32, along with their rounding error. So small updates add up as they
///   would in f32.
/// - A gradient that isn't finite is an error, and then nothing changes. The host waits for a GPU to find one, except
///   within [`defer_checks`](crate::defer_checks).
/// - So is a model that has changed under it: a gradient for a parameter that no optimiser holds, a weight that the
///   model has replaced, or one that it has frozen since the forward pass.
/// - As in PyTorch, a parameter with no gradient is left alone and does not count the step.
///   [`Accumulator`](super::Accumulator) names such parameters.
#[derive(Debug)]
pub struct AnyOptimizer {
    pub(super) config: OptimizerConfig,
    /// The learning rates of the next step, indexed as in [`OptimizerConfig::method`].
    pub(super) rates: Vec<f64>,
    pub(super) slots: Vec<Slot>,
    pub(super) ignored: Vec<Held>,
    /// Whether any parameter that it doesn't hold is left out on purpose, as in candle-nn.
    pub(crate) ignores_others: bool,
    pub(super) var_maps: VarMaps,
    /// Those of the weights.
    ids: FxHashSet<TensorId>,
    storages: FxHashSet<usize>,
    checks: StepChecks,
}

/// What a caller knows of the gradients that it hands over.
#[derive(Clone, Copy, Default)]
pub struct Known {
    pub are_finite: bool,
    /// When the work on them began.
    pub began: Option<Time>,
}

impl AnyOptimizer {
    pub(super) fn of_slots(config: OptimizerConfig, slots: Vec<Slot>) -> Self {
        Self {
            rates: config.base_rates().collect(),
            ids: slots.iter().map(|slot| slot.weight.id()).collect(),
            storages: slots.iter().map(|slot| storage_address(&slot.weight)).collect(),
            checks: StepChecks::for_training(slots.iter().map(|slot| &*slot.weight)),
            ignored: Vec::new(),
            ignores_others: false,
            var_maps: VarMaps::default(),
            config,
            slots,
        }
    }

    /// Says that `variables` are left out on purpose, as when an optimiser of another crate trains them. A gradient for
    /// a parameter that is neither held nor ignored by any of this crate's optimisers is an error.
    pub fn ignore(&mut self, variables: impl IntoIterator<Item = Var>) {
        self.ignored.extend(variables.into_iter().map(|variable| Held::new(Holder::Optimiser, &variable)));
    }

    /// The options, with each group's base rate.
    pub fn config(&self) -> &OptimizerConfig {
        &self.config
    }

    /// The rates of the next step: that of the parameters in no group, and then each group's.
    pub fn learning_rates(&self) -> &[f64] {
        &self.rates
    }

    /// Gives every group the rate that `schedule` has for its base rate at `step`.
    pub fn follow(&mut self, schedule: &Schedule, step: usize) {
        self.rates = self.config.base_rates().map(|base| schedule.learning_rate(base, step)).collect();
    }

    /// Saves the options, the rates and all state as safetensors, under the names that `model` gives its parameters.
    /// The old file stays whole on failure. [`Run`](super::Run) saves the model and the optimiser as one.
    pub fn save(&self, model: &dyn Layer, path: impl AsRef<Path>) -> Result<()> {
        self.snapshot(model)?.write(path.as_ref())
    }

    /// Restores all that [`save`](Self::save) wrote. Load the model first: it must have the weights that it had then.
    /// If anything doesn't fit, nothing changes.
    pub fn load(&mut self, model: &dyn Layer, path: impl AsRef<Path>) -> Result<()> {
        self.restore_paired(model, Saved::open(path.as_ref())?)
    }

    /// [`load`](Self::load), for weights that deliberately differ from the saved ones, such as an average of several
    /// checkpoints.
    pub fn load_unpaired(&mut self, model: &dyn Layer, path: impl AsRef<Path>) -> Result<()> {
        self.restore(model, Saved::open(path.as_ref())?)
    }

    pub(super) fn snapshot(&self, model: &dyn Layer) -> Result<state_file::Snapshot> {
        self.check_ready()?;
        state_file::Snapshot::new(&self.config, &self.rates, &self.named_slots(model)?)
    }

    /// Loads the state, if the model has the weights that it was saved with.
    pub(super) fn restore_paired(&mut self, model: &dyn Layer, saved: Saved) -> Result<()> {
        saved.check_weights(&self.named_slots(model)?)?;
        self.restore(model, saved)
    }

    /// Loads the state, whatever weights the model has.
    pub(super) fn restore(&mut self, model: &dyn Layer, saved: Saved) -> Result<()> {
        (self.config, self.rates, self.slots) = saved.fill(self.named_slots(model)?, model)?;
        Ok(())
    }

    fn named_slots(&self, model: &dyn Layer) -> Result<Vec<(String, Slot)>> {
        named(&self.slots, model, self.name())
    }

    pub(super) fn holds(&self, variable: TensorId) -> bool {
        self.ids.contains(&variable)
    }

    pub(super) fn is_reached_by(&self, gradients: &GradStore) -> bool {
        self.slots.iter().any(|slot| gradients.get(&slot.weight).is_some())
    }

    pub(super) fn name(&self) -> &'static str {
        self.config.name()
    }

    fn check_ready(&self) -> Result<()> {
        if let Some(rate) = self.rates.iter().find(|rate| !(rate.is_finite() && **rate >= 0.0)) {
            let hint = if rate.is_nan() { "; if a LambdaLR was loaded, give it its function again" } else { "" };
            bail!("{}: lr must be finite and at least 0, but is {rate}{hint}", self.name())
        }
        self.config.check().map_err(|error| error.of(self.name()))
    }

    /// Refuses a step that would leave a parameter untrained, or train one that the model no longer does.
    pub(super) fn check_matches_model(&mut self, name: &str, gradients: &GradStore, began: Option<Time>) -> Result<()> {
        self.var_maps.register_new_parameters();
        if !self.ignores_others {
            check_all_held(name, gradients.get_ids().copied().filter(|&id| !self.holds(id)))?;
        }
        check_slots(name, &self.slots, gradients, began)
    }

    fn check_fit(&self, index: usize, gradient: &Tensor) -> Result<()> {
        let name = self.name();
        let slot = &self.slots[index];
        if !slot.fits(gradient) {
            bail!(
                "{name}: the gradient of {} has {:?} {:?}, and doesn't fit its variable of {:?} {:?}, or is on another device",
                describe(&slot.weight),
                gradient.dtype(),
                gradient.dims(),
                slot.weight.dtype(),
                slot.weight.dims()
            )
        }
        if self.storages.contains(&storage_address(gradient)) {
            bail!("{name}: the gradient of {} shares its storage with a variable", describe(&slot.weight))
        }
        Ok(())
    }

    pub(super) fn step_knowing(&mut self, gradients: &GradStore, known: Known) -> Result<()> {
        // Everything is checked first, so that a refused step changes nothing.
        let name = self.name();
        self.check_ready()?;
        self.check_matches_model(name, gradients, known.began)?;
        let mut with_gradients = Vec::new();
        for (index, slot) in self.slots.iter().enumerate() {
            if let Some(gradient) = gradients.get(&slot.weight) {
                self.check_fit(index, gradient)?;
                with_gradients.push((index, gradient));
            }
        }
        if !known.are_finite {
            let tensors = Vec::from_iter(with_gradients.iter().map(|&(_, gradient)| gradient));
            check_gradients(name, &tensors, &self.checks, |index| {
                describe(&self.slots[with_gradients[index].0].weight)
            })?;
        }

        step_all(&mut self.slots, &with_gradients, &self.config, &self.rates)
    }
}

impl Optimizer for AnyOptimizer {
    type Config = OptimizerConfig;

    /// Variables have no paths, so groups need [`OptimizerConfig::build`]. A variable that is given twice is updated
    /// once, and one that is not a float is left out.
    fn new(variables: Vec<Var>, config: OptimizerConfig) -> Result<Self> {
        let name = config.name();
        config.check().map_err(|error| error.of(name))?;
        if !config.groups.is_empty() {
            bail!("{name}: groups are chosen by path, and variables have none; use `OptimizerConfig::build`")
        }
        let mut seen = HashSet::new();
        let mut slots = Vec::new();
        for weight in variables.into_iter().map(Var::into_inner) {
            if weight.dtype().is_float() && seen.insert(weight.id()) {
                let assignment = Assignment::of_unnamed(&weight, &config);
                slots.push(Slot::new(None, weight, assignment).with_initial_state(&config)?);
            }
        }
        let weights = Vec::from_iter(slots.iter().map(|slot| (describe(&slot.weight), Tensor::clone(&slot.weight))));
        parameters::check_ties(&weights).map_err(|cause| Error::msg(format!("{name}: {cause}")))?;
        Ok(Self::of_slots(config, slots))
    }

    fn step(&mut self, gradients: &GradStore) -> Result<()> {
        self.step_knowing(gradients, Known::default())
    }

    /// A loss that depends on none of the variables is an error, since nothing would be learnt.
    fn backward_step(&mut self, loss: &Tensor) -> Result<()> {
        let gradients = backward_retaining_graph(loss)?;
        if !self.is_reached_by(&gradients) {
            self.check_matches_model(self.name(), &gradients, None)?;
            bail!(
                "{}: no gradient reached any of its variables; did the model run under `no_grad`, or was it frozen \
                 since the optimiser was made?",
                self.name()
            )
        }
        self.step_knowing(&gradients, Known { began: Some(Time::of(loss)), ..Known::default() })
    }

    /// The rate of the parameters that are in no group.
    fn learning_rate(&self) -> f64 {
        self.rates[0]
    }

    /// Sets the rate of the parameters that are in no group. Each group's rate is scaled in proportion, or set to `lr`
    /// if the ungrouped base rate is 0.
    fn set_learning_rate(&mut self, lr: f64) {
        let own = self.config.method(0).common().lr;
        let scaled = |base: f64| if own == 0.0 { lr } else { lr * (base / own) };
        self.rates = self.config.base_rates().map(scaled).collect();
    }
}
