//! The weights of a model that can be quantised.

use std::collections::HashMap;

use candle_core::Result;

use crate::backend::Weight;
use crate::layer::{Embedding, adaptable_weight, adaptable_weight_mut};
use crate::tensor::{parameters, ties};
use crate::tree::{Kind, Layer, join, tensors};

/// One weight, which several layers hold if it is tied.
pub struct Matrix {
    /// Its path in each of them. There is at least one.
    pub names: Vec<String>,
    pub weight: Weight,
}

/// Those that only `Linear` and `Embedding` layers hold, and all of them whole. Anything else would read the codes as
/// values.
pub fn matrices(model: &dyn Layer) -> Vec<Matrix> {
    let modules = model.named_modules();
    let weights = modules.iter().filter_map(|(path, layer)| Some((join(path, "weight"), weight_of(*layer)?)));
    let weights: HashMap<String, &Weight> = weights.collect();
    let tensors = tensors(model, Kind::Any);
    let mut matrices = Vec::new();
    for tie in ties(&tensors) {
        let (base_name, base) = tie.base();
        if tie.members().all(|(name, member)| weights.contains_key(name) && member.layout() == base.layout()) {
            let names = tie.members().map(|(name, _)| name.clone()).collect();
            matrices.push(Matrix { names, weight: weights[base_name].clone() });
        }
    }
    matrices
}

fn weight_of(layer: &dyn Layer) -> Option<&Weight> {
    // `max_norm` changes the weight.
    let is_rewritten = layer.downcast_ref::<Embedding>().is_some_and(|it| it.options().max_norm.is_some());
    adaptable_weight(layer).filter(|_| !is_rewritten).map(|weight| weight.base())
}

/// Gives each matrix's layers its new weight.
pub fn replace(model: &mut dyn Layer, changes: &[(&Matrix, Weight)]) -> Result<()> {
    let mut by_name = HashMap::new();
    for (Matrix { names, weight: old }, new) in changes {
        parameters::record_replacement(&names[0], old.tensor(), new.tensor());
        if parameters::is_trained(old.tensor()) {
            new.tensors().iter().for_each(parameters::mark_trained);
        }
        by_name.extend(names.iter().map(|name| (name, new)));
    }
    model.apply(&mut |path, layer| {
        let Some(&weight) = by_name.get(&join(path, "weight")) else { return Ok(()) };
        adaptable_weight_mut(layer).into_iter().for_each(|own| own.set_base(weight.clone()));
        Ok(())
    })
}
