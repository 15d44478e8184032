//! Walks over a whole tree, and the listings that they give.

use std::collections::HashMap;

use candle_core::{Result, Tensor, TensorId, Var};

use super::layer::{Layer, Member, MemberMut};
use crate::backend::QuantizedWeight;
use crate::tensor::{Named, parameters, ties};

/// Takes a layer's name or path, and the layer.
pub type LayerVisitor<'v> = &'v mut dyn FnMut(&str, &mut dyn Layer) -> Result<()>;

/// Which tensors to list.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Parameter,
    Buffer,
    Any,
    /// Any, less those of layers that are not serialisable.
    Saved,
}

pub fn join(path: &str, name: &str) -> String {
    if path.is_empty() { name.to_owned() } else { format!("{path}.{name}") }
}

/// Whether `name` is at `path` or below it.
pub fn holds(path: &str, name: &str) -> bool {
    name.strip_prefix(path).is_some_and(|rest| path.is_empty() || rest.is_empty() || rest.starts_with('.'))
}

#[inline(never)]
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
pub fn modules_where(root: &dyn Layer, include: fn(&dyn Layer) -> bool) -> Vec<(String, &dyn Layer)> {
    let mut found = Vec::new();
    let mut open = vec![(String::new(), root)];
    while let Some((path, layer)) = open.pop() {
        if include(layer) {
            open.extend(children(layer).into_iter().rev().map(|(name, child)| (join(&path, &name), child)));
            found.push((path, layer));
        }
    }
    found
}

#[inline(never)]
pub fn modules(root: &dyn Layer) -> Vec<(String, &dyn Layer)> {
    modules_where(root, |_| true)
}

/// The mode of `layer`, or of the first below it that stores one.
#[inline(never)]
pub fn stored_mode_of(layer: &dyn Layer) -> Option<bool> {
    layer.own_mode().or_else(|| modules(layer).into_iter().find_map(|(_, layer)| layer.own_mode()))
}

/// Whether `layer`, or any below it, is in training mode.
pub fn has_training_layer(layer: &dyn Layer) -> bool {
    any_layer(layer, 0, |layer, _| layer.own_mode() == Some(true))
}

/// Whether `eval` was called on `layer` or on a parent of it, and not only on a part of it, such as a teacher.
pub fn was_put_in_evaluation(layer: &dyn Layer) -> bool {
    let is_from_the_top: LayerTest =
        |layer, depth| layer.stored_mode().is_some_and(|mode| mode.is_evaluation_from(depth));
    layer.own_mode() == Some(false) || any_layer(layer, 0, is_from_the_top)
}

/// Takes a layer, and its depth in the tree.
type LayerTest = fn(&dyn Layer, usize) -> bool;

fn any_layer(layer: &dyn Layer, depth: usize, test: LayerTest) -> bool {
    let mut is_found = test(layer, depth);
    layer.visit(&mut |_, member| {
        if let Member::Child(child) = member {
            is_found = is_found || any_layer(child, depth + 1, test);
        }
    });
    is_found
}

/// Whether any two parameters are tied.
pub fn has_ties(layer: &dyn Layer) -> bool {
    ties(&tensors(layer, Kind::Parameter)).iter().any(|tie| tie.members().len() > 1)
}

/// Refuses a tree in which a tie has been cut.
pub fn check_ties(root: &dyn Layer) -> Result<()> {
    parameters::check_ties(&tensors(root, Kind::Parameter))
}

/// For a layer that may not be this crate's, and so has not registered its own.
pub fn register_parameters(root: &dyn Layer) {
    parameters::register(tensors(root, Kind::Parameter).iter().map(|(_, parameter)| parameter));
}

/// A tied tensor appears under each of its names.
pub fn tensors(root: &dyn Layer, kind: Kind) -> Vec<Named> {
    let layers = if kind == Kind::Saved { modules_where(root, Layer::is_serializable) } else { modules(root) };
    let mut tensors = Vec::new();
    for (path, layer) in layers {
        layer.visit(&mut |name, member| match member {
            Member::Parameter(tensor) if kind != Kind::Buffer => tensors.push((join(&path, name), tensor)),
            Member::Buffer(tensor) if kind != Kind::Parameter => tensors.push((join(&path, name), tensor)),
            Member::Quantized(weight) if kind != Kind::Buffer => {
                tensors.extend(weight.named_parts().map(|(name, part)| (join(&path, name), part.clone())));
            }
            _ => {}
        });
    }
    tensors
}

/// Each with the path of its layer. A tied one appears under each.
pub fn quantized_weights(root: &dyn Layer) -> Vec<(String, &QuantizedWeight)> {
    let mut weights = Vec::new();
    for (path, layer) in modules(root) {
        layer.visit(&mut |_, member| {
            if let Member::Quantized(weight) = member {
                weights.push((path.clone(), weight));
            }
        });
    }
    weights
}

/// For each tensor of a quantised weight, how many of the matrix's elements it counts as. The codes have them all.
pub fn quantized_parts(root: &dyn Layer) -> HashMap<TensorId, usize> {
    let mut sizes = HashMap::new();
    for (_, weight) in quantized_weights(root) {
        sizes.extend(weight.parts().iter().map(|part| (part.id(), 0)));
        sizes.insert(weight.codes().id(), weight.dims().iter().product());
    }
    sizes
}

/// The elements of those parameters that `is_counted` chooses.
pub fn count_parameters(root: &dyn Layer, is_counted: fn(&Tensor) -> bool) -> usize {
    let quantized = quantized_parts(root);
    let size = |tensor: Tensor| quantized.get(&tensor.id()).copied().unwrap_or(tensor.elem_count());
    root.parameters().into_iter().filter(is_counted).map(size).sum()
}

/// A tied tensor appears once.
#[inline(never)]
pub fn distinct_tensors(root: &dyn Layer, kind: Kind) -> Vec<Named> {
    ties(&tensors(root, kind)).iter().flat_map(|tie| tie.distinct()).cloned().collect()
}

#[inline(never)]
pub fn trainable_variables(root: &dyn Layer) -> Vec<Var> {
    root.parameters().iter().filter(|tensor| tensor.is_variable()).flat_map(Var::from_tensor).collect()
}

#[inline(never)]
pub fn parameter_count(root: &dyn Layer) -> usize {
    count_parameters(root, |_| true)
}

#[inline(never)]
pub fn unnamed<T>(named: Vec<(String, T)>) -> Vec<T> {
    named.into_iter().map(|(_, item)| item).collect()
}

pub fn visit_children_mut(layer: &mut dyn Layer, visitor: LayerVisitor) -> Result<()> {
    layer.visit_mut(&mut |name, member| match member {
        MemberMut::Child(child) => visitor(name, child),
        _ => Ok(()),
    })
}

/// Calls `function` on `layer`, which is at `path`, and on each layer below it, parents first.
#[inline(never)]
pub fn apply(layer: &mut dyn Layer, path: &str, function: LayerVisitor) -> Result<()> {
    function(path, layer)?;
    visit_children_mut(layer, &mut |name, child| apply(child, &join(path, name), function))
}
