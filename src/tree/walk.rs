//! Walks over a whole tree.

use std::collections::HashSet;

use candle_core::{Result, Tensor};

use super::layer::{Layer, Member, MemberMut};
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

pub fn children(layer: &dyn Layer) -> Vec<(String, &dyn Layer)> {
    let mut children = Vec::new();
    layer.visit(&mut |name, member| {
        if let Member::Child(child) = member {
            children.push((name.to_owned(), child));
        }
    });
    children
}

/// Parents first, leaving out each subtree whose root `include` refuses.
pub fn modules(root: &dyn Layer, include: impl Fn(&dyn Layer) -> bool) -> Vec<(String, &dyn Layer)> {
    let (mut found, mut open) = (Vec::new(), vec![(String::new(), root)]);
    while let Some((path, layer)) = open.pop() {
        if include(layer) {
            open.extend(children(layer).into_iter().rev().map(|(name, child)| (join(&path, &name), child)));
            found.push((path, layer));
        }
    }
    found
}

/// The mode of `layer`, or of the first below it that stores one.
pub fn stored_mode_of(layer: &dyn Layer) -> Option<bool> {
    layer.own_mode().or_else(|| layer.modules().into_iter().find_map(Layer::own_mode))
}

/// Whether any two parameters share their storage.
pub fn has_ties(layer: &dyn Layer) -> bool {
    let mut seen = HashSet::new();
    !tensors(layer, Kind::Parameter).iter().all(|(_, tensor)| seen.insert(storage_address(tensor)))
}

/// A tied tensor appears under each of its names.
pub fn tensors(root: &dyn Layer, kind: Kind) -> Vec<(String, Tensor)> {
    let mut found = Vec::new();
    for (path, layer) in modules(root, |layer| kind != Kind::Saved || layer.is_serializable()) {
        layer.visit(&mut |name, member| match (member, kind) {
            (Member::Parameter(tensor), Kind::Parameter | Kind::Saved)
            | (Member::Buffer(tensor), Kind::Buffer | Kind::Saved) => found.push((join(&path, name), tensor)),
            _ => {}
        });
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

pub fn apply(
    layer: &mut dyn Layer,
    path: &str,
    function: &mut dyn FnMut(&str, &mut dyn Layer) -> Result<()>,
) -> Result<()> {
    function(path, layer)?;
    layer.visit_mut(&mut |name, member| match member {
        MemberMut::Child(child) => apply(child, &join(path, name), function),
        _ => Ok(()),
    })
}
