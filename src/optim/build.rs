//! From a config and a model to an optimiser.

use std::collections::HashMap;

use candle_core::{Error, Result, bail};

use super::base::AnyOptimizer;
use super::config::OptimizerConfig;
use super::groups::assignments;
use super::mismatch::VarMaps;
use super::slot::Slot;
use crate::config::Setting;
use crate::tree::{Layer, check_ties};

impl OptimizerConfig {
    /// An optimiser of the parameters that are trainable now. `model` may be a `VarMap`.
    pub fn build(&self, model: &dyn Layer) -> Result<AnyOptimizer> {
        self.build_with(model, |_| Ok(()))
    }

    /// [`build`](Self::build), after the model was cast, moved or unfrozen. A parameter takes over the state that
    /// `earlier` has under its name, if that is of the same kind and shape. If the config is the same, so are the
    /// rates.
    pub fn rebuild(&self, model: &dyn Layer, earlier: &AnyOptimizer) -> Result<AnyOptimizer> {
        if earlier.slots.iter().any(|slot| slot.name.is_none()) {
            bail!("{}: the earlier optimiser was made from variables, which have no names to go by", earlier.name())
        }
        let by_name: HashMap<_, _> = earlier.slots.iter().map(|slot| (&slot.name, slot)).collect();
        let mut optimiser = self.build_with(model, |slot| {
            let Some(same) = by_name.get(&slot.name) else { return Ok(()) };
            let now = self.method(slot.assignment.group);
            let then = earlier.config.method(same.assignment.group);
            let fits = now.name() == then.name() && now.state(slot.weight.dims()) == then.state(same.weight.dims());
            if fits && slot.weight.shape() == same.weight.shape() { slot.copy_state_from(same) } else { Ok(()) }
        })?;
        optimiser.ignored.clone_from(&earlier.ignored);
        if *self == earlier.config {
            optimiser.rates.clone_from(&earlier.rates);
        }
        Ok(optimiser)
    }

    fn build_with(&self, model: &dyn Layer, prepare: impl Fn(&mut Slot) -> Result<()>) -> Result<AnyOptimizer> {
        let name = self.name();
        let assignments = self.check().and_then(|()| assignments(model, self)).map_err(|error| error.of(name))?;
        check_ties(model).map_err(|cause| Error::msg(format!("{name}: {cause}")))?;
        let mut trainable = model.named_parameters();
        trainable.retain(|(_, tensor)| tensor.is_variable() && tensor.dtype().is_float());
        if trainable.is_empty() {
            bail!("{name}: this {} has no trainable parameter", model.name())
        }
        let mut slots = Vec::new();
        for (path, weight) in trainable {
            let assignment = assignments[&path];
            let mut slot = Slot::new(Some(path), weight, assignment);
            prepare(&mut slot)?;
            slots.push(slot.with_initial_state(self)?);
        }
        let mut optimiser = AnyOptimizer::of_slots(self.clone(), slots);
        optimiser.var_maps = VarMaps::of(model);
        Ok(optimiser)
    }
}
