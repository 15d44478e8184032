//! Finds out that an optimiser or an accumulator no longer matches its model.

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, TensorId, bail};

use super::slot::Slot;
use crate::config::listing;
use crate::tensor::Time;
use crate::tensor::parameters::{Status, describe};

/// The trainable parameters among `ids` that are `wanted`, by name and from the oldest on. `None` if there are none.
pub fn parameters_where(ids: impl Iterator<Item = TensorId>, wanted: impl Fn(&Status) -> bool) -> Option<String> {
    let mut found = Vec::from_iter(ids.filter_map(Status::of).filter(wanted).map(|status| status.variable));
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

/// Refuses weights that have left the model, and gradients for those that it has frozen since.
pub fn check_slots(optimiser: &str, slots: &[Slot], gradients: &GradStore) -> Result<()> {
    let mut discarded = Vec::new();
    let mut frozen = Vec::new();
    for Slot { weight, .. } in slots {
        let Some(status) = Status::of(weight.id()) else { continue };
        match gradients.get(weight) {
            None if status.is_discarded => discarded.push(&**weight),
            Some(gradient) if status.frozen_at > Some(Time::of(gradient)) => frozen.push(&**weight),
            _ => {}
        }
    }
    if let Some(names) = names(discarded.into_iter()) {
        bail!("{optimiser}: the model has replaced or dropped {names}; make the optimiser again")
    }
    if let Some(names) = names(frozen.into_iter()) {
        bail!("{optimiser}: the model has frozen {names} since the backward pass; step before freezing")
    }
    Ok(())
}
