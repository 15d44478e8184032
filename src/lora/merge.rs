//! Folds adapters into their weights, and takes them out again.

use std::collections::HashSet;

use candle_core::{Result, Tensor, bail};

use super::attach::{Adapted, adapted_layers, for_each_linear};
use crate::backend::{Weight, first_not_finite};
use crate::config::listing;
use crate::layer::{Adapter, Linear, Lora};
use crate::ops::updated_weight;
use crate::tensor::{parameters, ties, transfer, variable_from};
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
    /// The layer's adapter, if it still has to be merged (`In`) or unmerged (`Out`).
    fn pending(self, linear: &Linear) -> Option<&Adapter> {
        match (self, &linear.lora) {
            (Self::In, Lora::Active(adapter)) | (Self::Out, Lora::Merged(adapter)) => Some(adapter),
            _ => None,
        }
    }
}

fn move_updates(model: &mut dyn Layer, direction: Direction) -> Result<()> {
    check(model, direction)?;
    for_each_linear(model, |path, linear| {
        let Some(adapter) = direction.pending(linear) else { return Ok(()) };
        let mut weight = updated(linear, adapter, direction)?;
        if linear.weight().is_variable() {
            weight = variable_from(&weight)?;
        }
        let mut adapter = Box::new(adapter.clone());
        adapter.to_device(weight.device())?;
        adapter.set_training(linear.is_training());

        parameters::record_replacement(&join(path, "weight"), linear.weight(), &weight);
        parameters::mark_trained(&weight);
        linear.set_weight(Weight::Float(weight));
        linear.set_lora(path, if direction == Direction::In { Lora::Merged(adapter) } else { Lora::Active(adapter) })
    })
}

/// Runs every check before the first change. The new weights are computed twice, because keeping them meanwhile would
/// double the memory.
fn check(model: &dyn Layer, direction: Direction) -> Result<()> {
    let mut changing = adapted_layers(model)?;
    changing.retain(|layer| direction.pending(layer.linear).is_some());
    let weights: HashSet<String> = changing.iter().map(|layer| join(&layer.path, "weight")).collect();
    let in_model = tensors(model, Kind::Any);
    for tie in ties(&in_model) {
        let names = Vec::from_iter(tie.members().map(|(name, _)| name));
        let Some(name) = names.iter().find(|name| weights.contains(**name)) else { continue };
        if names.len() > 1 {
            bail!("lora: {name} can't take its adapter's update, because it is tied ({})", listing(&names))
        }
    }
    for Adapted { path, linear, adapter } in changing {
        let weight = updated(linear, adapter, direction)?;
        if first_not_finite(&[&weight])?.is_some() {
            bail!("lora: with its adapter's update, {path}.weight would not be finite in {}", weight.dtype().as_str())
        }
    }
    Ok(())
}

fn updated(linear: &Linear, adapter: &Adapter, direction: Direction) -> Result<Tensor> {
    let weight = linear.stored_weight();
    let beside_weight = |factor: &Linear| transfer(&factor.weight().detach(), weight.device());
    let scale = if direction == Direction::In { adapter.scale } else { -adapter.scale };
    updated_weight(weight, &beside_weight(&adapter.down)?, &beside_weight(&adapter.up)?, scale)
}
