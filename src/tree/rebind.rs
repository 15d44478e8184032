//! Operations that put new tensors in the place of a tree's own.

use std::collections::{HashMap, HashSet};

use candle_core::{DType, Device, Result, Tensor, TensorId, Var, bail};

use super::node::Node;
use super::walk::{self, Kind};
use crate::random::Stream;
use crate::tensor::{check_float, convert, download, record_heir, storage_address, transfer, upload};

fn all_tensors<N: Node + ?Sized>(layer: &N) -> Vec<(String, Tensor)> {
    walk::distinct([Kind::Parameter, Kind::Buffer].map(|kind| walk::tensors(layer, kind)).concat())
}

/// [`replace`], for new tensors that are still the same parameters. An optimiser that holds the old ones can then tell.
fn rebind<N: Node + ?Sized>(layer: &mut N, change: impl Fn(&Tensor) -> Result<Option<Tensor>>) -> Result<()> {
    let tensors = all_tensors(layer);
    let replacements = replace(layer, &tensors, change)?;
    for (name, old) in &tensors {
        if let Some(new) = replacements.get(&old.id()) {
            record_heir(name, old, new);
        }
    }
    Ok(())
}

/// Replaces each of the tree's `tensors` for which `change` gives another. It is asked once for a tied tensor, and if
/// anything fails the tree is left as it was.
fn replace<N: Node + ?Sized>(
    layer: &mut N,
    tensors: &[(String, Tensor)],
    change: impl Fn(&Tensor) -> Result<Option<Tensor>>,
) -> Result<HashMap<TensorId, Tensor>> {
    let mut replacements = HashMap::new();
    for (_, old) in tensors {
        replacements.extend(change(old)?.map(|new| (old.id(), new)));
    }
    if replacements.is_empty() {
        return Ok(replacements);
    }
    // A view of a variable, such as its transpose, can be frozen with it. Nothing else can be done to it.
    for (name, view) in tensors.iter().filter(|(_, tensor)| tensor.track_op() && !tensor.is_variable()) {
        let shares = |tensor: &Tensor| storage_address(tensor) == storage_address(view);
        let is_base_replaced =
            || tensors.iter().any(|(_, other)| shares(other) && replacements.contains_key(&other.id()));
        if replacements.get(&view.id()).map_or_else(is_base_replaced, |new| !shares(new)) {
            bail!("{name} is computed from a variable and would lose its link to it; compute it in the forward pass")
        }
    }
    let mut swap = |_: &str, layer: &mut N| {
        layer.visit_tensors_mut(&mut |tensor| {
            if let Some(new) = replacements.get(&tensor.id()) {
                *tensor = new.clone();
            }
        })
    };
    // A layer may refuse a replacement, so a clone goes first.
    walk::apply(&mut *layer.boxed(), "", &mut swap)?;
    walk::apply(layer, "", &mut swap)?;
    Ok(replacements)
}

/// `new`, as a variable if `old` is one.
fn in_place_of(old: &Tensor, new: Tensor) -> Result<Tensor> {
    if old.is_variable() { Ok(Var::from_tensor(&new)?.into_inner()) } else { Ok(new) }
}

pub fn to_dtype<N: Node + ?Sized>(layer: &mut N, dtype: DType) -> Result<()> {
    check_float("to_dtype", dtype)?;
    rebind(layer, |old| {
        if !old.dtype().is_float() || old.dtype() == dtype {
            return Ok(None);
        }
        in_place_of(old, convert(&old.detach(), dtype)?).map(Some)
    })
}

pub fn to_device<N: Node + ?Sized>(layer: &mut N, device: &Device) -> Result<()> {
    rebind(layer, |old| {
        if old.device().same_device(device) {
            return Ok(None);
        }
        in_place_of(old, transfer(&old.detach(), device)?).map(Some)
    })
}

pub fn set_trainable<N: Node + ?Sized>(layer: &mut N, path: &str, trainable: bool) -> Result<()> {
    let path = path.trim_end_matches('.');
    let is_below = |name: &str| {
        name.strip_prefix(path).is_some_and(|rest| path.is_empty() || rest.is_empty() || rest.starts_with('.'))
    };
    let parameters = walk::tensors(layer, Kind::Parameter);
    let chosen: HashSet<TensorId> =
        parameters.iter().filter(|(name, _)| is_below(name)).map(|(_, tensor)| tensor.id()).collect();
    if chosen.is_empty() && !walk::modules(layer, |_| true).iter().any(|(name, _)| name == path) {
        bail!("{} has no layer or parameter at {path:?}", layer.name())
    }
    rebind(layer, |old| match (chosen.contains(&old.id()) && old.track_op() != trainable, trainable) {
        (true, true) => Ok(Some(Var::from_tensor(old)?.into_inner())),
        (true, false) => Ok(Some(old.detach())),
        (false, _) => Ok(None),
    })
}

pub fn unshare<N: Node + ?Sized>(layer: &mut N) -> Result<()> {
    // Making a variable copies, with no link to the original.
    replace(layer, &all_tensors(layer), |old| {
        let copy = Var::from_tensor(&old.detach())?;
        Ok(Some(if old.is_variable() { copy.into_inner() } else { copy.as_detached_tensor() }))
    })?;
    let mut copies = HashMap::new();
    walk::apply(layer, "", &mut |_, layer| {
        if let Some(stream) = layer.stream_mut() {
            // The original is kept so that no other stream can take its address.
            let (_, copy) =
                copies.entry(stream.identity()).or_insert_with(|| (stream.clone(), Stream::resumed(stream.position())));
            *stream = copy.clone();
        }
        Ok(())
    })
}

/// Gives each untracked strided or broadcast tensor storage of its own, so that it can be filled in place.
/// A view of another of the tree's tensors stays one.
pub fn make_contiguous<N: Node + ?Sized>(layer: &mut N) -> Result<()> {
    let tensors = all_tensors(layer);
    let bases: HashSet<usize> = tensors
        .iter()
        .filter(|(_, tensor)| tensor.is_contiguous())
        .map(|(_, tensor)| storage_address(tensor))
        .collect();
    rebind(layer, |old| {
        if old.track_op() || bases.contains(&storage_address(old)) {
            return Ok(None);
        }
        // On the host, since candle's GPUs have no strided copy for some dtypes.
        upload(&download(old)?.contiguous()?, old.device()).map(Some)
    })
}
