//! Finds the layers that the options name, as PEFT does.

use std::collections::HashSet;

use candle_core::{Error, Result, bail};
use fancy_regex::escape;

use super::options::{LoraOptions, TargetModules};
use super::regex::whole_path_regex;
use crate::config::{ancestors, ends_in, listing, quoted};
use crate::layer::{Linear, MultiheadAttention};
use crate::tree::{Layer, holds, join};

type Module<'a> = (String, &'a dyn Layer);

/// The outermost layers that are trained whole. Unlike a target's name, an ending here need not start at a dot.
pub fn saved_whole(model: &dyn Layer, options: &LoraOptions) -> HashSet<String> {
    let mut paths: Vec<String> = Vec::new();
    for (path, _) in model.named_modules() {
        let is_within_last = paths.last().is_some_and(|last| holds(last, &path));
        if !is_within_last && options.saved_endings().any(|ending| path.ends_with(ending)) {
            paths.push(path);
        }
    }
    paths.into_iter().collect()
}

/// Refuses a name that matches nothing, which is likely misspelt. PEFT doesn't, so a saved config may have one.
pub fn check_each_name_matches(model: &dyn Layer, targets: &TargetModules) -> Result<()> {
    let TargetModules::Names(names) = targets else { return Ok(()) };
    let modules = model.named_modules();
    let known: HashSet<&str> = modules[1..].iter().flat_map(|(path, _)| endings(path)).collect();
    if let Some(name) = names.iter().find(|name| !known.contains(name.as_str())) {
        bail!("target_modules: {} matches no layer, so correct or remove it; {}", quoted(name), choices(&modules[1..]))
    }
    Ok(())
}

/// The layers that get an adapter, in the tree's order.
pub fn adapted<'a>(
    model: &'a dyn Layer,
    targets: &TargetModules,
    saved_whole: &HashSet<String>,
) -> Result<Vec<(String, &'a Linear)>> {
    let mut modules = model.named_modules();
    // PyTorch's attention reads this layer's weight and never calls it, so PEFT's adapter there has no effect.
    let attentions = modules.iter().filter(|(_, layer)| layer.downcast_ref::<MultiheadAttention>().is_some());
    let bypassed = HashSet::<String>::from_iter(attentions.map(|(path, _)| join(path, "out_proj")));
    modules.retain(|(path, _)| !path.is_empty());

    let is_chosen = match targets {
        TargetModules::Names(names) => by_names(&modules, names),
        TargetModules::Regex(pattern) => by_regex(&modules, pattern)?,
        TargetModules::AllLinear => {
            let is_wanted =
                |(path, layer): &Module| is_linear(*layer) && !ends_in(path, "lm_head") && !bypassed.contains(path);
            modules.iter().map(is_wanted).collect()
        }
    };
    let mut adapted = Vec::new();
    for ((path, layer), is_chosen) in modules.iter().zip(is_chosen) {
        if !is_chosen || ancestors(path).any(|outer| saved_whole.contains(outer)) {
            continue;
        }
        let Some(linear) = layer.downcast_ref::<Linear>() else {
            let is_candle_nn = layer.downcast_ref::<candle_nn::Linear>().is_some();
            let found = if is_candle_nn {
                "candle-nn's, which `.into()` converts".into()
            } else {
                format!("of type {}", layer.name())
            };
            bail!("target_modules: only this crate's Linear takes an adapter, and {path} is {found}")
        };
        if bypassed.contains(path) {
            bail!("target_modules: {path} is within a MultiheadAttention, where PEFT would never use its adapter")
        }
        adapted.push((path.clone(), linear));
    }
    if adapted.is_empty() {
        bail!("target_modules: {} has no such Linear layer outside its modules_to_save", model.name())
    }
    Ok(adapted)
}

/// Targets that choose exactly these paths, in PEFT too.
pub fn matching_exactly(model: &dyn Layer, paths: Vec<&str>) -> TargetModules {
    let chosen: HashSet<&str> = paths.iter().copied().collect();
    let is_also_matched =
        |(path, _): &Module| !chosen.contains(path.as_str()) && endings(path).any(|ending| chosen.contains(ending));
    if model.named_modules().iter().any(is_also_matched) {
        return TargetModules::Regex(Vec::from_iter(paths.into_iter().map(escape)).join("|"));
    }
    paths.into()
}

fn is_linear(layer: &dyn Layer) -> bool {
    layer.downcast_ref::<Linear>().is_some() || layer.downcast_ref::<candle_nn::Linear>().is_some()
}

/// A path, and each rest of it after a dot.
fn endings(path: &str) -> impl Iterator<Item = &str> {
    std::iter::once(path).chain(path.match_indices('.').map(|(dot, _)| &path[dot + 1..]))
}

fn by_names(modules: &[Module], names: &[String]) -> Vec<bool> {
    let names: HashSet<&str> = names.iter().map(String::as_str).collect();
    modules.iter().map(|(path, _)| endings(path).any(|ending| names.contains(ending))).collect()
}

fn by_regex(modules: &[Module], pattern: &str) -> Result<Vec<bool>> {
    let shown = quoted(pattern);
    let search = || {
        let regex = whole_path_regex(pattern, modules.len())?;
        modules.iter().map(|(path, _)| regex.is_match(path).map_err(Error::wrap)).collect::<Result<Vec<bool>>>()
    };
    match search() {
        Err(cause) => bail!("target_modules: {shown} is not a usable regular expression: {:.300}", cause.to_string()),
        Ok(is_chosen) if is_chosen.contains(&true) => Ok(is_chosen),
        Ok(_) => bail!(
            "target_modules: the regular expression {shown} matches no layer's whole path (names go in a list); {}",
            choices(modules)
        ),
    }
}

fn choices(modules: &[Module]) -> String {
    let linears = Vec::from_iter(modules.iter().filter(|(_, layer)| is_linear(*layer)).map(|(path, _)| path));
    if linears.is_empty() {
        return "the model has no Linear layer to adapt".into();
    }
    format!("the Linear layers to choose from are {}", listing(&linears))
}
