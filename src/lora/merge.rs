//! Folds adapters into their weights, and takes them out again.

use std::collections::HashSet;

use candle_core::{Result, bail};

use super::attach::{Adapted, adapted_layers};
use crate::backend::{Weight, first_not_finite};
use crate::config::listing;
use crate::layer::adaptable_weight_mut;
use crate::layer::adapter::{AdaptableWeight, Lora};
use crate::tensor::{parameters, ties, variable_from};
use crate::tree::{Kind, Layer, join, tensors};

/// Adds each adapter's update to its weight. The model then runs as fast as the base, and has and saves only the base's
/// tensors. The weights are new ones, so a clone of the model doesn't change. A [quantised](crate::quant) one
/// becomes floats.
///
/// A weight that is tied can't take an update without another layer's taking it too, and is an error.
pub fn merge(model: &mut dyn Layer) -> Result<()> {
    move_updates(model, Direction::In)
}

/// Undoes [`merge`], by subtracting. Each weight may be off by a rounding of its dtype afterwards.
///
/// The adapters are the same variables as before, unless the model was moved meanwhile.
pub fn unmerge(model: &mut dyn Layer) -> Result<()> {
    move_updates(model, Direction::Out)
}

/// Whether the updates go into the weights or out of them.
#[derive(Clone, Copy, PartialEq)]
enum Direction {
    In,
    Out,
}

impl Direction {
    /// Whether the layer's adapter still has to be merged (`In`) or unmerged (`Out`).
    fn is_pending(self, weight: &AdaptableWeight) -> bool {
        matches!((self, weight.lora()), (Self::In, Lora::Active(_)) | (Self::Out, Lora::Merged(..)))
    }
}

fn move_updates(model: &mut dyn Layer, direction: Direction) -> Result<()> {
    check(model, direction)?;
    model.apply(&mut |path, layer| {
        let is_training = layer.is_training();
        let Some(weight) = adaptable_weight_mut(layer).filter(|weight| direction.is_pending(weight)) else {
            return Ok(());
        };
        let (mut values, lora) = weight.toggled()?;
        let old = weight.base().tensor();
        if old.is_variable() {
            values = variable_from(&values)?;
        }
        parameters::record_replacement(&join(path, "weight"), old, &values);
        parameters::mark_trained(&values);
        weight.set_base(Weight::Float(values));
        weight.set_lora(path, lora)?;
        weight.active_adapter_mut().into_iter().for_each(|adapter| adapter.set_training(is_training));
        Ok(())
    })
}

/// Runs every check before the first change. The new weights are computed twice, because keeping them meanwhile would
/// double the memory.
fn check(model: &dyn Layer, direction: Direction) -> Result<()> {
    let mut changing = adapted_layers(model)?;
    changing.retain(|layer| direction.is_pending(layer.weight));
    let weights: HashSet<String> = changing.iter().map(|layer| join(&layer.path, "weight")).collect();
    let in_model = tensors(model, Kind::Any);
    for tie in ties(&in_model) {
        let names = Vec::from_iter(tie.members().map(|(name, _)| name));
        let Some(name) = names.iter().find(|name| weights.contains(**name)) else { continue };
        if names.len() > 1 {
            bail!("lora: {name} can't take its adapter's update, because it is tied ({})", listing(&names))
        }
    }
    for Adapted { path, weight, .. } in changing {
        let (weight, _) = weight.toggled()?;
        if first_not_finite(&[&weight])?.is_some() {
            bail!("lora: with its adapter's update, {path}.weight would not be finite in {}", weight.dtype().as_str())
        }
    }
    Ok(())
}
