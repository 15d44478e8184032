//! Operations that put new tensors in the place of a tree's own.

use std::collections::{HashMap, HashSet};

use candle_core::{DType, Device, Result, Tensor, TensorId, bail};

use super::layer::{Layer, MemberMut};
use super::walk::{self, Kind};
use crate::config::quoted;
use crate::tensor::{
    Named, Tie, check_float, contiguous, convert, download, parameters, storage_address, storage_order,
};
use crate::tensor::{ties, transfer, upload, variable_from};

/// The new tensors, by the ids of the old.
type Replacements = HashMap<TensorId, Tensor>;
/// Gives the replacements for one group of tied tensors.
type Change<'a> = &'a dyn Fn(&Tie) -> Result<Replacements>;

/// Replaces what `change` says of each tie, and gives each old parameter with its new one. If anything fails, the tree
/// is left as it was.
fn rebind(layer: &mut dyn Layer, change: Change) -> Result<Vec<[Tensor; 2]>> {
    let earlier = walk::tensors(layer, Kind::Parameter);
    let mut replacements = gather(&walk::tensors(layer, Kind::Any), change)?;
    replace(layer, &replacements)?;
    let mut changes = Vec::new();
    for (name, old) in earlier {
        if let Some(new) = replacements.remove(&old.id()) {
            parameters::record_replacement(&name, &old, &new);
            changes.push([old, new]);
        }
    }
    Ok(changes)
}

fn gather(tensors: &[Named], change: Change) -> Result<Replacements> {
    let mut replacements = HashMap::new();
    for tie in ties(tensors) {
        replacements.extend(change(&tie)?);
    }
    Ok(replacements)
}

/// Puts each new tensor wherever the tree holds the old one.
pub fn replace(layer: &mut dyn Layer, replacements: &Replacements) -> Result<()> {
    if replacements.is_empty() {
        return Ok(());
    }
    let replaced = |tensor: &Tensor| replacements.get(&tensor.id()).unwrap_or(tensor).clone();
    let mut swap = |_: &str, layer: &mut dyn Layer| {
        layer.visit_mut(&mut |_, member| {
            match member {
                MemberMut::Parameter(tensor) | MemberMut::Buffer(tensor) => *tensor = replaced(tensor),
                MemberMut::Quantized(weight) => *weight = weight.map_parts(|part| Ok(replaced(part)))?,
                MemberMut::Child(_) => {}
            }
            Ok(())
        })
    };
    // A layer may refuse a replacement, so a clone goes first.
    walk::apply(&mut *layer.boxed(), "", &mut swap)?;
    walk::apply(layer, "", &mut swap)
}

/// Moves a whole tie to `copy`, a copy of its base. Each member that `will_track` becomes a view of it as a variable.
fn moved_to(tie: &Tie, copy: Tensor, will_track: &dyn Fn(&Named) -> bool) -> Result<Replacements> {
    let (_, base) = tie.base();
    if !base.is_variable()
        && let Some((name, _)) = tie.members().find(|(_, member)| member.track_op())
    {
        bail!("{name} is computed from a variable and would lose its link to it; compute it in the forward pass")
    }
    let copy = if tie.members().any(will_track) { variable_from(&copy)? } else { copy };
    let frozen = copy.detach();
    if copy.is_variable() {
        parameters::set_variable_of(&frozen, &copy);
    }
    let moved = |member| tie.view_like(member, if will_track(member) { &copy } else { &frozen });
    tie.members().map(|member| Ok((member.1.id(), moved(member)?))).collect()
}

fn is_tracked((_, tensor): &Named) -> bool {
    tensor.track_op()
}

#[inline(never)]
pub fn to_dtype(layer: &mut dyn Layer, dtype: DType) -> Result<()> {
    check_float("to_dtype", dtype)?;
    // A quantised weight's scales would only lose digits.
    let quantized = walk::quantized_parts(layer);
    let cast = |tie: &Tie| {
        let (_, base) = tie.base();
        if !base.dtype().is_float() || base.dtype() == dtype || quantized.contains_key(&base.id()) {
            return Ok(Replacements::new());
        }
        moved_to(tie, convert(&base.detach(), dtype)?, &is_tracked)
    };
    rebind(layer, &cast)?;
    walk::apply(layer, "", &mut |_, layer| {
        layer.visit_mut(&mut |_, member| {
            if let MemberMut::Quantized(weight) = member {
                *weight = weight.with_dtype(dtype);
            }
            Ok(())
        })
    })
}

#[inline(never)]
pub fn to_device(layer: &mut dyn Layer, device: &Device) -> Result<()> {
    let moved = |tie: &Tie| {
        let (_, base) = tie.base();
        if base.device().same_device(device) {
            return Ok(Replacements::new());
        }
        moved_to(tie, transfer(&base.detach(), device)?, &is_tracked)
    };
    rebind(layer, &moved).map(drop)
}

#[inline(never)]
pub fn freeze(layer: &mut dyn Layer, path: &str) -> Result<()> {
    for [old, frozen] in set_trainable(layer, path, false)? {
        if old.is_variable() {
            parameters::record_freezing(&old, &frozen);
        }
    }
    Ok(())
}

/// Freezes a clone of a tree, in a way that says nothing about the variables of the original.
#[inline(never)]
pub fn detach(clone: &mut dyn Layer) -> Result<()> {
    set_trainable(clone, "", false).map(drop)
}

#[inline(never)]
pub fn unfreeze(layer: &mut dyn Layer, path: &str) -> Result<()> {
    set_trainable(layer, path, true).map(drop)
}

fn set_trainable(layer: &mut dyn Layer, path: &str, trainable: bool) -> Result<Vec<[Tensor; 2]>> {
    let path = path.trim_end_matches('.');
    let parameters: HashSet<String> = walk::tensors(layer, Kind::Parameter).into_iter().map(|(name, _)| name).collect();
    let chosen: HashSet<&String> = parameters.iter().filter(|name| walk::holds(path, name)).collect();
    if chosen.is_empty() && !walk::modules(layer).iter().any(|(name, _)| name == path) {
        bail!("{} has no layer or parameter at {}", layer.name(), quoted(path))
    }
    let quantized = walk::quantized_parts(layer);
    rebind(layer, &|tie| {
        let is_to_change = |member: &Named| parameters.contains(&member.0) && is_tracked(member) != trainable;
        let is_chosen = tie.members().any(|(name, _)| chosen.contains(name));
        if !is_chosen || !tie.members().any(is_to_change) {
            return Ok(Replacements::new());
        }
        let changing = tie.members().filter(|member| is_to_change(member));
        if !trainable {
            Ok(changing.map(|(_, member)| (member.id(), member.detach())).collect())
        } else if quantized.contains_key(&tie.base().1.id()) {
            bail!("{} is quantised, so it can't be trained; call `quant::dequantize` first", tie.base().0)
        } else if let Some(variable) = variable_of(tie) {
            changing.map(|member| Ok((member.1.id(), tie.view_like(member, &variable)?))).collect()
        } else {
            // By id, as a buffer may be the very tensor that a parameter is.
            let thawing: HashSet<TensorId> = changing.map(|(_, member)| member.id()).collect();
            moved_to(tie, tie.base().1.clone(), &|(_, member)| thawing.contains(&member.id()))
        }
    })
}

/// The variable that the tie's base is, or was until it was frozen.
fn variable_of(tie: &Tie) -> Option<Tensor> {
    let (_, base) = tie.base();
    if base.is_variable() {
        return Some(base.clone());
    }
    let is_of_base =
        |variable: &Tensor| storage_address(variable) == storage_address(base) && variable.layout() == base.layout();
    tie.members().find_map(|(_, member)| parameters::variable_of(member).filter(is_of_base))
}

/// Gives the tree tensors and random streams of its own.
pub fn unshare(layer: &mut dyn Layer) -> Result<()> {
    // The copies have no history, so a cut tie would pass for two weights.
    walk::check_ties(layer)?;
    let originals = walk::tensors(layer, Kind::Parameter);
    // Making a variable copies, with no link to the original.
    let copied = |tie: &Tie| moved_to(tie, variable_from(&tie.base().1.detach())?, &is_tracked);
    let replacements = gather(&walk::tensors(layer, Kind::Any), &copied)?;
    replace(layer, &replacements)?;
    for (name, original) in &originals {
        let copy = &replacements[&original.id()];
        parameters::register_at(name, copy);
        if parameters::is_trained(original) {
            parameters::mark_trained(copy);
        }
    }
    let mut copies = HashMap::new();
    walk::apply(layer, "", &mut |_, layer| {
        layer.unshare_hidden()?;
        if let Some(stream) = layer.stream_mut() {
            // The original is kept so that no other stream can take its address.
            let (_, copy) =
                copies.entry(stream.identity()).or_insert_with(|| (stream.clone(), stream.resumed(stream.position())));
            *stream = copy.clone();
        }
        Ok(())
    })
}

/// Gives each untracked weight that has gaps or repeats storage of its own, so that it can be filled in place. It
/// leaves those that are named in `unfilled`.
pub fn make_fillable(layer: &mut dyn Layer, unfilled: &HashSet<String>) -> Result<()> {
    let compacted = |tie: &Tie| {
        let (name, base) = tie.base();
        if storage_order(base).is_some() || tie.members().any(is_tracked) || unfilled.contains(name) {
            return Ok(Replacements::new());
        }
        // On the host, since candle's GPUs have no strided copy for some dtypes.
        moved_to(tie, upload(&contiguous(&download(base)?)?, base.device())?, &is_tracked)
    };
    rebind(layer, &compacted).map(drop)
}
