//! Walks over a whole tree.

use std::collections::HashSet;

use candle_core::{Result, Tensor};

use super::node::{ChildVisitor, FieldKind, Node};
use crate::tensor::storage_address;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Parameter,
    Buffer,
    /// Both, less those of layers that are not serialisable.
    Saved,
}

fn join(path: &str, name: &str) -> String {
    if path.is_empty() { name.to_owned() } else { format!("{path}.{name}") }
}

/// Parents first, leaving out each subtree whose root `include` refuses.
pub fn modules<N: Node + ?Sized>(root: &N, include: impl Fn(&N) -> bool) -> Vec<(String, &N)> {
    let mut found = Vec::new();
    let mut open = vec![(String::new(), root)];
    while let Some((path, layer)) = open.pop() {
        if include(layer) {
            open.extend(layer.own_children().into_iter().rev().map(|(name, child)| (join(&path, &name), child)));
            found.push((path, layer));
        }
    }
    found
}

/// The mode of `layer`, or of the first below it that stores one.
pub fn stored_mode_of<N: Node + ?Sized>(layer: &N) -> Option<bool> {
    layer.own_mode().or_else(|| modules(layer, |_| true).into_iter().find_map(|(_, layer)| layer.own_mode()))
}

/// Whether any two parameters share their storage.
pub fn has_ties<N: Node + ?Sized>(layer: &N) -> bool {
    let mut seen = HashSet::new();
    !tensors(layer, Kind::Parameter).iter().all(|(_, tensor)| seen.insert(storage_address(tensor)))
}

/// A tied tensor appears under each of its names.
pub fn tensors<N: Node + ?Sized>(root: &N, kind: Kind) -> Vec<(String, Tensor)> {
    let mut found = Vec::new();
    for (path, layer) in modules(root, |layer| kind != Kind::Saved || layer.is_serializable()) {
        for (name, tensor, role) in layer.own_tensors() {
            if let (_, Kind::Saved) | (FieldKind::Parameter, Kind::Parameter) | (FieldKind::Buffer, Kind::Buffer) =
                (role, kind)
            {
                found.push((join(&path, &name), tensor));
            }
        }
    }
    found
}

pub fn distinct(mut tensors: Vec<(String, Tensor)>) -> Vec<(String, Tensor)> {
    let mut seen = HashSet::new();
    tensors.retain(|(_, tensor)| seen.insert(tensor.id()));
    tensors
}

pub fn unnamed<T>(named: Vec<(String, T)>) -> Vec<T> {
    named.into_iter().map(|(_, item)| item).collect()
}

pub fn apply<N: Node + ?Sized>(layer: &mut N, path: &str, function: ChildVisitor<N>) -> Result<()> {
    function(path, layer)?;
    layer.visit_children_mut(&mut |name, child| apply(child, &join(path, name), function))
}
