//! Adds adapters to a model, and takes them off.

use std::collections::BTreeMap;

use candle_core::{Error, Result, bail};

use super::options::LoraOptions;
use super::plan::Plan;
use super::targets;
use crate::config::{Options, quoted};
use crate::layer::adapter::{AdaptableWeight, Adapter, Lora};
use crate::layer::{adaptable_weight, adaptable_weight_mut};
use crate::random::Generator;
use crate::tree::Layer;

/// Gives each target a new adapter, and freezes all else but the `modules_to_save`. Build the optimiser afterwards.
///
/// The model's outputs stay as they were until it is trained. Beside a half-precision weight, the adapter is in f32.
pub fn attach(model: &mut dyn Layer, options: &LoraOptions, generator: &mut Generator) -> Result<()> {
    let options = options.clone().checked("lora")?;
    let paths = Vec::from_iter(model.named_modules().into_iter().map(|(path, _)| path));
    let matches_a_layer = |ending: &str| paths.iter().any(|path| path.ends_with(ending));
    if let Some(ending) = options.modules_to_save.iter().find(|ending| !matches_a_layer(ending)) {
        bail!("lora: modules_to_save: {} matches no layer", quoted(ending))
    }
    let plan = targets::check_each_name_matches(model, &options.target_modules)
        .and_then(|()| generator.rewind_on_error(|generator| Plan::new(model, &options, generator)));
    let plan = plan.map_err(|cause| Error::msg(format!("lora: {cause}")))?;
    plan.apply(model, Vec::new())
}

/// Drops the adapters. What was merged stays in the weights, and the base stays frozen.
pub fn remove(model: &mut dyn Layer) -> Result<()> {
    adapted_layers(model)?;
    model.apply(&mut |path, layer| {
        adaptable_weight_mut(layer).map_or(Ok(()), |weight| weight.set_lora(path, Lora::None))
    })
}

/// A layer that has an adapter, merged or not.
pub(super) struct Adapted<'a> {
    pub path: String,
    pub weight: &'a AdaptableWeight,
    pub adapter: &'a Adapter,
}

/// In the tree's order. Having none is an error.
pub(super) fn adapted_layers(model: &dyn Layer) -> Result<Vec<Adapted<'_>>> {
    let mut adapted = Vec::new();
    for (path, layer) in model.named_modules() {
        let Some(weight) = adaptable_weight(layer) else { continue };
        match weight.lora() {
            Lora::None => {}
            Lora::Active(adapter) | Lora::Merged(adapter, _) => adapted.push(Adapted { path, weight, adapter }),
        }
    }
    if adapted.is_empty() {
        bail!("lora: this {} has no adapter; call `lora::attach` or `lora::load` first", model.name())
    }
    Ok(adapted)
}

/// What each adapter that isn't merged multiplies its update by, by the path of its layer.
pub(crate) fn active_scales(model: &dyn Layer) -> BTreeMap<String, f64> {
    let scale_of = |layer: &dyn Layer| Some(adaptable_weight(layer)?.active_adapter()?.scale);
    model.named_modules().into_iter().filter_map(|(path, layer)| Some((path, scale_of(layer)?))).collect()
}
