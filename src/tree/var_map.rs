//! Any model built on a `VarMap`, as a flat layer.

use candle_core::{Result, Tensor, bail};
use candle_nn::VarMap;

use super::field::{Field, FieldKind};
use super::layer::{Layer, Visitor, VisitorMut};
use crate::tensor::lock;

/// Sorted by name, because the map keeps no order.
fn members(map: &VarMap) -> Vec<(String, Tensor, FieldKind)> {
    let variables = lock(map.data());
    let mut members: Vec<_> =
        variables.iter().map(|(name, var)| (name.clone(), var.as_tensor().clone(), FieldKind::by_name(name))).collect();
    members.sort_by(|a, b| a.0.cmp(&b.0));
    members
}

/// Gives any candle model this crate's checkpoints and gradient report. BatchNorm's running statistics and its
/// count are buffers. `VarMap` has a `save` and a `load` of its own, so write `Layer::save(&map, path)`.
impl Layer for VarMap {
    fn visit<'a>(&'a self, visitor: Visitor<'_, 'a>) {
        members(self).into_iter().for_each(|(name, tensor, kind)| visitor(&name, kind.member(tensor)));
    }

    fn visit_mut(&mut self, visitor: VisitorMut) -> Result<()> {
        for (name, mut tensor, kind) in members(self) {
            let id = tensor.id();
            tensor.visit_field_mut(&name, kind, visitor)?;
            if tensor.id() != id {
                bail!("a VarMap can't be cast, moved, frozen or copied: its model would keep the old {name}")
            }
        }
        Ok(())
    }
}
