//! Finds out that an optimiser or an accumulator no longer matches its model.

use std::fmt;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, TensorId, bail};
use candle_nn::VarMap;

use super::slot::Slot;
use crate::config::listing;
use crate::tensor::parameters::{Status, describe, register_at};
use crate::tensor::{Time, lock};
use crate::tree::{Kind, Layer, tensors};

/// The trainable parameters among `ids` that are `wanted`, by name and from the oldest on. `None` if there are none.
pub fn parameters_where(ids: impl Iterator<Item = TensorId>, wanted: impl Fn(&Status) -> bool) -> Option<String> {
    let parameters = ids.filter_map(Status::of).filter(|status| status.parameter_since.is_some());
    let mut found = Vec::from_iter(parameters.filter(wanted).map(|status| status.variable));
    found.sort_by_key(Time::of);
    names(found.iter())
}

fn names<'a>(parameters: impl Iterator<Item = &'a Tensor>) -> Option<String> {
    let names = Vec::from_iter(parameters.map(describe));
    (!names.is_empty()).then(|| listing(&names))
}

/// Refuses gradients that no optimiser would apply.
pub fn check_all_held(optimiser: &str, reached: impl Iterator<Item = TensorId>) -> Result<()> {
    let Some(names) = parameters_where(reached, |status| !status.has_optimiser) else { return Ok(()) };
    bail!(
        "{optimiser}: the loss depends on {names}, which no optimiser holds; make the optimiser again after casting, \
         moving, unfreezing or replacing a layer, or attaching adapters. What is not to be trained must be frozen, or \
         given to the optimiser's `ignore`"
    )
}

/// Refuses weights that have left the model, and gradients for those that it has frozen since. `began` is when the
/// work on the gradients began, if that is known.
pub fn check_slots(optimiser: &str, slots: &[Slot], gradients: &GradStore, began: Option<Time>) -> Result<()> {
    let mut discarded = Vec::new();
    let mut frozen = Vec::new();
    for Slot { weight, steps, .. } in slots {
        let Some(status) = Status::of(weight.id()) else { continue };
        // A list of variables may have buffers too, of which a model holds only views.
        let is_parameter = status.parameter_since.is_some() || *steps > 0;
        let is_in_model = status.has_other_holder || status.freezing.is_some();
        match (gradients.get(weight), status.freezing) {
            (None, _) if is_parameter && !is_in_model => discarded.push(&**weight),
            (Some(gradient), Some(freezing)) if freezing.came_after(began.unwrap_or(Time::of(gradient))) => {
                frozen.push(&**weight);
            }
            _ => {}
        }
    }
    if let Some(names) = names(discarded.into_iter()) {
        bail!("{optimiser}: the model has replaced or dropped {names}; make the optimiser again")
    }
    if let Some(names) = names(frozen.into_iter()) {
        bail!(
            "{optimiser}: the model, or a clone of it, has frozen {names} since the forward pass; step first, or \
             take an `inference_copy` in the place of a frozen clone"
        )
    }
    Ok(())
}

/// The `VarMap`s of a model. Any of candle-nn's layers may add parameters to one later.
#[derive(Clone, Default)]
pub struct VarMaps(Vec<(VarMap, usize)>);

impl VarMaps {
    pub fn of(model: &dyn Layer) -> Self {
        let maps = model.modules().into_iter().filter_map(<dyn Layer>::downcast_ref::<VarMap>);
        Self(maps.map(|map| (map.clone(), lock(map.data()).len())).collect())
    }

    pub fn register_new_parameters(&mut self) {
        for (map, known) in &mut self.0 {
            let count = lock(map.data()).len();
            if std::mem::replace(known, count) != count {
                tensors(map, Kind::Parameter).iter().for_each(|(path, parameter)| register_at(path, parameter));
            }
        }
    }
}

impl fmt::Debug for VarMaps {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("VarMaps").finish_non_exhaustive()
    }
}
