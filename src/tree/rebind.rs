//! Operations that put new tensors in the place of a tree's own.

use std::collections::{HashMap, HashSet};

use candle_core::{DType, Device, Result, Tensor, TensorId, Var, bail};

use super::bonds::TieFacts;
use super::layer::{Layer, MemberMut};
use super::walk::{self, Kind, Listing};
use crate::tensor::{Named, Tie, check_float, convert, download, record_heir, storage_address, storage_order, ties};
use crate::tensor::{transfer, upload};

/// The new tensors, by the ids of the old.
type Replacements = HashMap<TensorId, Tensor>;
/// Gives the replacements for one group of tied tensors.
type Change<'a> = &'a dyn Fn(&Tie) -> Result<Replacements>;

/// Replaces what `change` says of each tie. If anything fails, the tree is left as it was.
///
/// The new tensors are still the same parameters, which an optimiser that holds the old ones is told.
fn rebind(layer: &mut dyn Layer, change: Change) -> Result<()> {
    let Listing { tensors, tied_outside, .. } = walk::list_tensors(layer);
    let replacements = gather(&tensors, change)?;
    let changes = tensors.iter().filter_map(|(name, old)| Some((name, old, replacements.get(&old.id())?)));
    for (name, old, new) in changes.clone() {
        let Some(TieFacts { names, has_views }) = tied_outside.get(name) else { continue };
        let is_moved = storage_address(old) != storage_address(new);
        // A view outside would go on tracking a variable that no layer holds.
        let strands_a_view = *has_views && old.is_variable();
        if is_moved || strands_a_view {
            bail!(
                "{name} is tied to a tensor outside this {} ({names}), and would come apart from it; \
                 call this on the model that holds both, or on a `deep_clone`",
                layer.name()
            )
        }
    }
    replace(layer, &replacements)?;
    let mut recorded = HashSet::new();
    for (name, old, new) in changes {
        if recorded.insert(old.id()) {
            record_heir(name, old, new);
        }
    }
    Ok(())
}

fn gather(tensors: &[Named], change: Change) -> Result<Replacements> {
    let mut replacements = HashMap::new();
    for tie in ties(tensors) {
        replacements.extend(change(&tie)?);
    }
    Ok(replacements)
}

fn replace(layer: &mut dyn Layer, replacements: &Replacements) -> Result<()> {
    if replacements.is_empty() {
        return Ok(());
    }
    let mut swap = |_: &str, layer: &mut dyn Layer| {
        layer.visit_mut(&mut |_, member| {
            if let MemberMut::Parameter(tensor) | MemberMut::Buffer(tensor) = member
                && let Some(new) = replacements.get(&tensor.id())
            {
                *tensor = new.clone();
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
    let copy = if tie.members().any(will_track) { Var::from_tensor(&copy)?.into_inner() } else { copy };
    let frozen = copy.detach();
    let moved = |member| tie.view_like(member, if will_track(member) { &copy } else { &frozen });
    tie.members().map(|member| Ok((member.1.id(), moved(member)?))).collect()
}

fn is_tracked((_, tensor): &Named) -> bool {
    tensor.track_op()
}

#[inline(never)]
pub fn to_dtype(layer: &mut dyn Layer, dtype: DType) -> Result<()> {
    check_float("to_dtype", dtype)?;
    rebind(layer, &|tie| {
        let (_, base) = tie.base();
        if !base.dtype().is_float() || base.dtype() == dtype {
            return Ok(Replacements::new());
        }
        moved_to(tie, convert(&base.detach(), dtype)?, &is_tracked)
    })
}

#[inline(never)]
pub fn to_device(layer: &mut dyn Layer, device: &Device) -> Result<()> {
    rebind(layer, &|tie| {
        let (_, base) = tie.base();
        if base.device().same_device(device) {
            return Ok(Replacements::new());
        }
        moved_to(tie, transfer(&base.detach(), device)?, &is_tracked)
    })
}

#[inline(never)]
pub fn set_trainable(layer: &mut dyn Layer, path: &str, trainable: bool) -> Result<()> {
    let path = path.trim_end_matches('.');
    let parameters: HashSet<String> = walk::tensors(layer, Kind::Parameter).into_iter().map(|(name, _)| name).collect();
    let chosen: HashSet<&String> = parameters.iter().filter(|name| walk::holds(path, name)).collect();
    if chosen.is_empty() && !walk::modules(layer).iter().any(|(name, _)| name == path) {
        bail!("{} has no layer or parameter at {path:?}", layer.name())
    }
    rebind(layer, &|tie| {
        let is_to_change = |member: &Named| parameters.contains(&member.0) && is_tracked(member) != trainable;
        let is_chosen = tie.members().any(|(name, _)| chosen.contains(name));
        if !is_chosen || !tie.members().any(is_to_change) {
            return Ok(Replacements::new());
        }
        let changing = tie.members().filter(|member| is_to_change(member));
        let (_, base) = tie.base();
        if !trainable {
            Ok(changing.map(|(_, member)| (member.id(), member.detach())).collect())
        } else if base.is_variable() {
            changing.map(|member| Ok((member.1.id(), tie.view_like(member, base)?))).collect()
        } else {
            // By id, as a buffer may be the very tensor that a parameter is.
            let thawing: HashSet<TensorId> = changing.map(|(_, member)| member.id()).collect();
            moved_to(tie, base.clone(), &|(_, member)| thawing.contains(&member.id()))
        }
    })
}

/// Gives the tree tensors and random streams of its own.
pub fn unshare(layer: &mut dyn Layer) -> Result<()> {
    let replacements = gather(&walk::list_tensors(layer).tensors, &|tie| {
        // Making a variable copies, with no link to the original.
        moved_to(tie, Var::from_tensor(&tie.base().1.detach())?.into_inner(), &is_tracked)
    })?;
    replace(layer, &replacements)?;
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

/// Gives each untracked weight that has gaps or repeats storage of its own, so that it can be filled in place.
pub fn make_fillable(layer: &mut dyn Layer) -> Result<()> {
    rebind(layer, &|tie| {
        let (_, base) = tie.base();
        if storage_order(base).is_some() || tie.members().any(is_tracked) {
            return Ok(Replacements::new());
        }
        // On the host, since candle's GPUs have no strided copy for some dtypes.
        moved_to(tie, upload(&download(base)?.contiguous()?, base.device())?, &is_tracked)
    })
}
