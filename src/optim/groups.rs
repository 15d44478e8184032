//! Which group each of a model's parameters belongs to.

use std::collections::{HashMap, HashSet};

use candle_core::{Tensor, TensorId};
use wildmatch::WildMatch;

use super::config::{OptimizerConfig, at_group};
use crate::config::{Checked, Invalid, Json};
use crate::tensor::storage_address;
use crate::tree::{Kind, Layer, Member, tensors};

/// Where a parameter stands in an optimiser.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    /// As [`OptimizerConfig::method`] counts them.
    pub group: usize,
    pub decays: bool,
}

impl Place {
    /// That of a variable whose name is not known.
    pub fn of_unnamed(variable: &Tensor, config: &OptimizerConfig) -> Self {
        Self { group: 0, decays: config.decay_biases_and_norms || variable.rank() >= 2 }
    }
}

/// The place of each parameter by its name. A tied one is in the first group that matches any of its names.
pub fn places(model: &dyn Layer, config: &OptimizerConfig) -> Checked<HashMap<String, Place>> {
    let parameters = tensors(model, Kind::Parameter);
    let mut groups: HashMap<usize, usize> = HashMap::new();
    for (index, group) in config.groups.iter().enumerate() {
        for path in &group.params {
            let pattern = WildMatch::new(path.trim_end_matches('.'));
            let matched = Vec::from_iter(parameters.iter().filter(|(name, _)| is_at_or_below(&pattern, name)));
            for (_, tensor) in &matched {
                groups.entry(storage_address(tensor)).or_insert(index + 1);
            }
            if !matched.iter().any(|(_, tensor)| groups[&storage_address(tensor)] == index + 1) {
                let cause = match parameters.first() {
                    _ if !matched.is_empty() => "matches only parameters of earlier groups".into(),
                    Some((name, _)) => format!("matches no parameter; their paths look like {name:?}"),
                    None => "matches no parameter".into(),
                };
                let error = Invalid::new(format!("{} {cause}", Json::Text(path.clone()).brief()));
                return Err(at_group(index)(error.within("params")));
            }
        }
    }

    let of_norms = parameters_of_norms(model);
    let place = |(name, tensor): &(String, Tensor)| {
        let is_bias = name.rsplit('.').next().is_some_and(|last| last.contains("bias"));
        let is_spared = is_bias || tensor.rank() < 2 || of_norms.contains(&tensor.id());
        let group = groups.get(&storage_address(tensor)).copied().unwrap_or(0);
        (name.clone(), Place { group, decays: config.decay_biases_and_norms || !is_spared })
    };
    Ok(parameters.iter().map(place).collect())
}

fn is_at_or_below(pattern: &WildMatch, name: &str) -> bool {
    let mut layers = name.match_indices('.').map(|(dot, _)| &name[..dot]);
    pattern.matches(name) || layers.any(|path| pattern.matches(path))
}

/// By the type's name, so that a user's own norm counts. Its children don't.
fn parameters_of_norms(model: &dyn Layer) -> HashSet<TensorId> {
    let mut ids = HashSet::new();
    for norm in model.modules().into_iter().filter(|layer| layer.name().ends_with("Norm")) {
        norm.visit(&mut |_, member| {
            if let Member::Parameter(tensor) = member {
                ids.insert(tensor.id());
            }
        });
    }
    ids
}
