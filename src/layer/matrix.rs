//! Finds the weight of a `Linear` or an `Embedding` in a tree, to adapt or to quantise it.

use super::adapter::AdaptableWeight;
use super::embedding::Embedding;
use super::linear::Linear;
use crate::tree::Layer;

pub fn adaptable_weight(layer: &dyn Layer) -> Option<&AdaptableWeight> {
    match layer.downcast_ref::<Linear>() {
        Some(linear) => Some(&linear.weight),
        None => Some(&layer.downcast_ref::<Embedding>()?.weight),
    }
}

pub fn adaptable_weight_mut(layer: &mut dyn Layer) -> Option<&mut AdaptableWeight> {
    if layer.downcast_ref::<Linear>().is_some() {
        return Some(&mut layer.downcast_mut::<Linear>()?.weight);
    }
    Some(&mut layer.downcast_mut::<Embedding>()?.weight)
}
