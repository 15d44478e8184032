//! Which group each of a model's parameters belongs to.

use std::collections::{HashMap, HashSet};

use candle_core::{Tensor, TensorId};

use super::config::{OptimizerConfig, at_group};
use crate::config::{Checked, Invalid, Json, PathIndex};
use crate::tensor::ties;
use crate::tree::{Kind, Layer, Member, tensors};

/// A parameter's group, and whether weight decay applies to it.
#[derive(Clone, Copy, Debug)]
pub struct Assignment {
    /// The index that [`OptimizerConfig::method`] takes.
    pub group: usize,
    pub decays: bool,
}

impl Assignment {
    /// For a variable whose name is not known.
    pub fn of_unnamed(variable: &Tensor, config: &OptimizerConfig) -> Self {
        Self { group: 0, decays: config.decay_biases_and_norms || variable.rank() >= 2 }
    }
}

/// The assignment of each parameter by its name. A tied one is in the first group that matches any of its names.
pub fn assignments(model: &dyn Layer, config: &OptimizerConfig) -> Checked<HashMap<String, Assignment>> {
    let parameters = tensors(model, Kind::Parameter);
    let ties = ties(&parameters);
    let members =
        ties.iter().enumerate().flat_map(|(tie, members)| members.members().map(move |(name, _)| (name.as_str(), tie)));
    let (names, tie_of): (Vec<_>, Vec<_>) = members.unzip();
    let paths = PathIndex::new(names);
    let mut groups: Vec<Option<usize>> = vec![None; ties.len()];
    for (index, group) in config.groups.iter().enumerate() {
        // Group 0 is that of the parameters that nothing matches.
        let number = index + 1;
        for path in &group.params {
            let matched = Vec::from_iter(paths.matches(path).into_iter().map(|member| tie_of[member]));
            for &tie in &matched {
                groups[tie].get_or_insert(number);
            }
            if !matched.iter().any(|&tie| groups[tie] == Some(number)) {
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
    let mut assignments = HashMap::new();
    for (tie, group) in ties.iter().zip(groups) {
        for (name, tensor) in tie.members() {
            let is_bias = name.rsplit('.').next().is_some_and(|last| last.contains("bias"));
            let is_exempt = is_bias || tensor.rank() < 2 || of_norms.contains(&tensor.id());
            let decays = config.decay_biases_and_norms || !is_exempt;
            assignments.insert(name.clone(), Assignment { group: group.unwrap_or(0), decays });
        }
    }
    Ok(assignments)
}

/// A norm is recognised by its type's name, so that a user's own norm counts. Its children's parameters don't.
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
