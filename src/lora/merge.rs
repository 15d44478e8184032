//! Folds adapters into their weights, and takes them out again.

use std::collections::HashSet;
use std::sync::Arc;

use candle_core::{Result, Tensor, Var, bail};

use super::attach::{adapters, for_each_linear};
use crate::backend::first_not_finite;
use crate::config::listing;
use crate::layer::{Adapter, Linear, Lora};
use crate::ops::updated_weight;
use crate::tensor::{record_heir, ties, transfer};
use crate::tree::{Layer, census, join};

/// Adds each adapter's update to its weight. The model then runs as fast as the base, and has and saves only the base's
/// tensors. The weights are new ones, so a clone of the model doesn't change.
///
/// A weight that is tied can't take an update without another layer's taking it too, and is an error.
pub fn merge(model: &mut dyn Layer) -> Result<()> {
    check(model, |lora| matches!(lora, Lora::Active(_)), 1.0)?;
    for_each_linear(model, |path, linear| {
        let Some(adapter) = linear.active_adapter().cloned() else { return Ok(()) };
        update(path, linear, &adapter, 1.0)?;
        linear.lora = Lora::Merged(Arc::new(adapter));
        Ok(())
    })
}

/// Undoes [`merge`], by subtracting. Each weight may be off by a rounding of its dtype afterwards.
///
/// The adapters are the same variables as before, unless the model was moved or copied meanwhile.
pub fn unmerge(model: &mut dyn Layer) -> Result<()> {
    check(model, |lora| matches!(lora, Lora::Merged(_)), -1.0)?;
    for_each_linear(model, |path, linear| {
        let Lora::Merged(merged) = &linear.lora else { return Ok(()) };
        let mut adapter = if Arc::strong_count(merged) > 1 { merged.deep_clone()? } else { Adapter::clone(merged) };
        adapter.to_device(linear.weight().device())?;
        adapter.set_training(linear.is_training());
        update(path, linear, &adapter, -1.0)?;
        linear.lora = Lora::Active(Box::new(adapter));
        Ok(())
    })
}

/// All that can refuse comes before the first change. Keeping the new weights meanwhile would double the memory.
fn check(model: &dyn Layer, is_to_change: impl Fn(&Lora) -> bool, sign: f64) -> Result<()> {
    let mut changing = adapters(model)?;
    changing.retain(|(_, linear, _)| is_to_change(&linear.lora));
    let weights: HashSet<String> = changing.iter().map(|(path, ..)| join(path, "weight")).collect();
    let census = census(model, |_| true);
    for tie in ties(&census.tensors) {
        let names = Vec::from_iter(tie.members().map(|(name, _)| name));
        let Some(name) = names.iter().find(|name| weights.contains(**name)) else { continue };
        let outside = census.tied_outside.get(*name);
        if names.len() > 1 || outside.is_some() {
            let names = outside.cloned().unwrap_or_else(|| listing(&names));
            bail!("lora: {name} can't take its adapter's update, because it is tied ({names})")
        }
    }
    for (path, linear, adapter) in changing {
        if first_not_finite(&[&updated(linear, adapter, sign)?])?.is_some() {
            bail!(
                "lora: with its adapter's update, {path}.weight would not be finite in {}",
                linear.weight().dtype().as_str()
            )
        }
    }
    Ok(())
}

fn updated(linear: &Linear, adapter: &Adapter, sign: f64) -> Result<Tensor> {
    let weight = linear.weight();
    let beside_weight = |factor: &Linear| transfer(&factor.weight().detach(), weight.device());
    updated_weight(weight, &beside_weight(&adapter.down)?, &beside_weight(&adapter.up)?, sign * adapter.scale)
}

fn update(path: &str, linear: &mut Linear, adapter: &Adapter, sign: f64) -> Result<()> {
    let mut weight = updated(linear, adapter, sign)?;
    if linear.weight().is_variable() {
        weight = Var::from_tensor(&weight)?.into_inner();
    }
    record_heir(&join(path, "weight"), linear.weight(), &weight);
    linear.set_weight(weight);
    Ok(())
}
