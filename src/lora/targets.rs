//! Finds the layers that the options name, as PEFT does.

use std::collections::HashSet;

use candle_core::{Error, Result, bail};
use fancy_regex::escape;

use super::options::{LoraOptions, TargetModules};
use super::regex::whole_path_regex;
use crate::backend::Weight;
use crate::config::{ancestors, ends_in, listing, quoted};
use crate::layer::adapter::Host;
use crate::layer::{Embedding, EmbeddingBag, Linear, MultiheadAttention};
use crate::tree::{Layer, holds, join};

type Module<'a> = (String, &'a dyn Layer);

/// A layer that gets an adapter.
pub struct Target<'a> {
    pub path: String,
    pub host: Host,
    pub weight: &'a Weight,
}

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
    options: &LoraOptions,
    saved_whole: &HashSet<String>,
) -> Result<Vec<Target<'a>>> {
    let mut modules = model.named_modules();
    // PyTorch's attention reads this layer's weight and never calls it, so PEFT's adapter there has no effect.
    let attentions = modules.iter().filter(|(_, layer)| layer.downcast_ref::<MultiheadAttention>().is_some());
    let bypassed = HashSet::<String>::from_iter(attentions.map(|(path, _)| join(path, "out_proj")));
    modules.retain(|(path, _)| !path.is_empty());

    let is_chosen = match &options.target_modules {
        TargetModules::Names(names) => by_names(&modules, names, options),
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
        if bypassed.contains(path) {
            bail!("target_modules: {path} is within a MultiheadAttention, where PEFT would never use its adapter")
        }
        adapted.push(Target::new(path, *layer)?);
    }
    if adapted.is_empty() {
        let blocks = if options.layers_to_transform.is_empty() { "" } else { " and within its layers_to_transform" };
        bail!("target_modules: {} has no such Linear layer outside its modules_to_save{blocks}", model.name())
    }
    Ok(adapted)
}

impl<'a> Target<'a> {
    fn new(path: &str, layer: &'a dyn Layer) -> Result<Self> {
        let target = |host, weight| Ok(Self { path: path.into(), host, weight });
        if let Some(linear) = layer.downcast_ref::<Linear>() {
            return target(Host::Linear, linear.stored_weight());
        }
        let is_candle_nn = is_linear(layer) || layer.downcast_ref::<candle_nn::Embedding>().is_some();
        // A bag passes for the table that it wraps.
        let is_bag = layer.downcast_ref::<EmbeddingBag>().is_some();
        let found = match layer.downcast_ref::<Embedding>().filter(|_| !is_bag) {
            Some(table) if table.options().max_norm.is_none() => return target(Host::Embedding, table.stored_weight()),
            Some(_) => "one whose max_norm changes the base".into(),
            None if is_candle_nn => "candle-nn's, which `.into()` converts".into(),
            None => format!("of type {}", layer.name()),
        };
        bail!("target_modules: only this crate's Linear and Embedding take an adapter, and {path} is {found}")
    }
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

fn by_names(modules: &[Module], names: &[String], options: &LoraOptions) -> Vec<bool> {
    let names: HashSet<&str> = names.iter().map(String::as_str).collect();
    let blocks: HashSet<usize> = options.layers_to_transform.iter().copied().collect();
    let is_in_blocks = |path| {
        blocks.is_empty() || block_of(path, &options.layers_pattern).is_some_and(|block| blocks.contains(&block))
    };
    // A whole path is chosen in any block.
    let is_chosen =
        |path| names.contains(path) || (endings(path).any(|ending| names.contains(ending)) && is_in_blocks(path));
    modules.iter().map(|(path, _)| is_chosen(path.as_str())).collect()
}

/// The last number in a path that follows the first of `patterns` to have one. PEFT passes over a number that ends the
/// path, and one whose list is the model's own child.
fn block_of(path: &str, patterns: &[String]) -> Option<usize> {
    let (parent, _) = path.rsplit_once('.')?;
    let numbered = |(dot, _): (usize, &str)| Some((&parent[..dot], parent[dot + 1..].split('.').next()?.parse().ok()?));
    let last_after = |is_list: &dyn Fn(&str) -> bool| {
        parent.rmatch_indices('.').filter_map(numbered).find(|(list, _)| is_list(list)).map(|(_, number)| number)
    };
    if patterns.is_empty() {
        return last_after(&|list| list.contains('.'));
    }
    patterns.iter().find_map(|pattern| last_after(&|list| list.ends_with(&format!(".{pattern}"))))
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
