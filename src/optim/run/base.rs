//! The frozen base of a model with adapters. A run stores only its fingerprint.

use std::collections::{BTreeMap, HashSet};

use candle_core::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::checkpoint::Source;
use crate::config::listing;
use crate::lora::active_scales;
use crate::optim::state_file::Fingerprint;
use crate::tensor::parameters::is_trained;
use crate::tensor::{Named, ties};
use crate::tree::{Kind, Layer, tensors};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Base {
    /// By path.
    pub weights: BTreeMap<String, Fingerprint>,
    /// What each adapter's update is multiplied by, by the path of its layer.
    scales: BTreeMap<String, f64>,
    /// Whether the adapters are in PEFT's files, and not in the run's own.
    pub has_peft_files: bool,
}

impl Base {
    /// The frozen parameters of `model` that training has left alone, less any `in_files`. After an `earlier` save, it
    /// is only those that are as they were then.
    pub fn of(model: &dyn Layer, in_files: &HashSet<String>, earlier: Option<&Self>) -> Result<Self> {
        let saved = HashSet::<String>::from_iter(tensors(model, Kind::Saved).into_iter().map(|(name, _)| name));
        let is_to_store = |(name, tensor): &Named| tensor.track_op() || is_trained(tensor) || in_files.contains(name);
        let parameters = tensors(model, Kind::Parameter);
        let mut weights = BTreeMap::new();
        for tie in ties(&parameters).iter().filter(|tie| !tie.members().any(is_to_store)) {
            for (name, tensor) in tie.members().filter(|(name, _)| saved.contains(name)) {
                let fingerprint = Fingerprint::of(tensor)?;
                if earlier.is_none_or(|earlier| earlier.weights.get(name) == Some(&fingerprint)) {
                    weights.insert(name.clone(), fingerprint);
                }
            }
        }
        Ok(Self { weights, scales: active_scales(model), has_peft_files: false })
    }

    /// Refuses a model that has other adapters or another base. `stored` is to fill the rest of it.
    pub fn check(&self, model: &dyn Layer, stored: &Source) -> Result<()> {
        let scales = active_scales(model);
        if let Some(path) =
            self.scales.keys().chain(scales.keys()).find(|path| self.scales.get(*path) != scales.get(*path))
        {
            bail!(
                "{path} doesn't have the adapter that it had in the run; call `lora::attach` with the same options first"
            )
        }
        let in_model = BTreeMap::from_iter(tensors(model, Kind::Saved));
        let is_unknown = |name: &&String| !self.weights.contains_key(*name) && !stored.entries.contains_key(*name);
        let unknown = Vec::from_iter(in_model.keys().filter(is_unknown));
        if !unknown.is_empty() {
            bail!("the run's model had no {}", listing(&unknown))
        }
        for (name, saved) in &self.weights {
            if in_model.get(name).map(Fingerprint::of).transpose()?.as_ref() != Some(saved) {
                bail!(
                    "the run trained adapters on another base model, whose {name} differs; it doesn't store the base, \
                     so load that first, in the same dtype"
                )
            }
        }
        Ok(())
    }
}
