//! Walks over a whole tree.

use std::collections::HashMap;

use candle_core::Result;

use super::bonds::{self, Holder, TieFacts};
use super::node::{ChildVisitor, FieldKind, Node};
use crate::tensor::{Named, ties};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Parameter,
    Buffer,
    /// Both, less those of layers that are not serialisable.
    Saved,
}

pub fn join(path: &str, name: &str) -> String {
    if path.is_empty() { name.to_owned() } else { format!("{path}.{name}") }
}

/// Whether `name` is at `path` or below it.
pub fn holds(path: &str, name: &str) -> bool {
    name.strip_prefix(path).is_some_and(|rest| path.is_empty() || rest.is_empty() || rest.starts_with('.'))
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

/// Whether any two parameters are tied.
pub fn has_ties<N: Node + ?Sized>(layer: &N) -> bool {
    ties(&tensors(layer, Kind::Parameter)).iter().any(|tie| tie.members().len() > 1)
}

/// All of a tree's tensors. A tied one appears under each of its names.
pub struct Census {
    pub tensors: Vec<Named>,
    kinds: Vec<FieldKind>,
    /// By the name of each tensor that is known to be tied to one outside the tree.
    pub tied_outside: HashMap<String, TieFacts>,
}

/// Taking it tells the layers of their ties.
pub fn census<N: Node + ?Sized>(root: &N, include: impl Fn(&N) -> bool) -> Census {
    let mut tensors = Vec::new();
    let mut kinds = Vec::new();
    let mut holders = Vec::new();
    for (path, layer) in modules(root, include) {
        for (name, tensor, kind) in layer.own_tensors() {
            tensors.push((join(&path, &name), tensor));
            kinds.push(kind);
            holders.push(layer.bonds().map(|bonds| Holder { bonds, name }));
        }
    }
    Census { tied_outside: bonds::renew(&tensors, &holders), tensors, kinds }
}

/// A tied tensor appears under each of its names.
pub fn tensors<N: Node + ?Sized>(root: &N, kind: Kind) -> Vec<Named> {
    let Census { tensors, kinds, .. } = census(root, |layer| kind != Kind::Saved || layer.is_serializable());
    let is_wanted = |role| match role {
        FieldKind::Parameter => kind != Kind::Buffer,
        FieldKind::Buffer => kind != Kind::Parameter,
    };
    tensors.into_iter().zip(kinds).filter(|&(_, role)| is_wanted(role)).map(|(tensor, _)| tensor).collect()
}

/// Each weight once.
pub fn distinct(tensors: Vec<Named>) -> Vec<Named> {
    ties(&tensors).iter().flat_map(|tie| tie.distinct()).cloned().collect()
}

pub fn unnamed<T>(named: Vec<(String, T)>) -> Vec<T> {
    named.into_iter().map(|(_, item)| item).collect()
}

pub fn apply<N: Node + ?Sized>(layer: &mut N, path: &str, function: ChildVisitor<N>) -> Result<()> {
    function(path, layer)?;
    layer.visit_children_mut(&mut |name, child| apply(child, &join(path, name), function))
}
