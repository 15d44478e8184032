//! Adds adapters to a model, and takes them off.

use candle_core::{Error, Result, bail};

use super::options::LoraOptions;
use super::plan::Plan;
use crate::config::Options;
use crate::layer::{Adapter, Linear, Lora};
use crate::random::Generator;
use crate::tree::Layer;

/// Gives each target a new adapter, and freezes all else but the `modules_to_save`. Build the optimiser afterwards.
///
/// The model's outputs stay as they were until it is trained. Beside a half-precision weight, the adapter is in f32.
pub fn attach(model: &mut dyn Layer, options: &LoraOptions, generator: &mut Generator) -> Result<()> {
    let options = options.clone().checked("lora")?;
    let paths = Vec::from_iter(model.named_modules().into_iter().map(|(path, _)| path));
    if let Some(ending) =
        options.modules_to_save.iter().find(|ending| !paths.iter().any(|path| path.ends_with(*ending)))
    {
        bail!("lora: modules_to_save: {ending:?} matches no layer")
    }
    let plan = generator.unless_refused(|generator| Plan::new(model, &options, generator));
    plan.map_err(|cause| Error::msg(format!("lora: {cause}")))?.carry_out(model, Vec::new())
}

/// Drops the adapters. What was merged stays in the weights, and the base stays frozen.
pub fn remove(model: &mut dyn Layer) -> Result<()> {
    adapters(model)?;
    for_each_linear(model, |_, linear| {
        linear.lora = Lora::None;
        Ok(())
    })
}

/// Those that are merged too, with the paths of their layers. Having none is an error.
pub(super) fn adapters(model: &dyn Layer) -> Result<Vec<(String, &Linear, &Adapter)>> {
    let mut adapters = Vec::new();
    for (path, layer) in model.named_modules() {
        let Some(linear) = layer.downcast_ref::<Linear>() else { continue };
        match &linear.lora {
            Lora::None => {}
            Lora::Active(adapter) | Lora::Merged(adapter) => adapters.push((path, linear, &**adapter)),
        }
    }
    if adapters.is_empty() {
        bail!("lora: this {} has no adapter; call `lora::attach` or `lora::load` first", model.name())
    }
    Ok(adapters)
}

pub(super) fn for_each_linear(
    model: &mut dyn Layer,
    mut change: impl FnMut(&str, &mut Linear) -> Result<()>,
) -> Result<()> {
    model.apply(&mut |path, layer| layer.downcast_mut().map_or(Ok(()), |linear| change(path, linear)))
}
