//! The differences between a checkpoint and a model that `transformers` tolerates.

use std::collections::HashSet;

use super::renaming::{Renaming, best_prefixes};
use crate::config::ends_in;

/// Buffers that are computed from the config, and that only some versions save.
const COMPUTED: [&str; 8] = [
    "position_ids",
    "token_type_ids",
    "inv_freq",
    "attn.bias",
    "attention.bias",
    "crossattention.bias",
    "masked_bias",
    "causal_mask",
];

/// The names of task heads, which sit beside a base model.
const HEADS: [&str; 14] = [
    "classification_head",
    "classifier",
    "cls",
    "discriminator_predictions",
    "embed_out",
    "final_logits_bias",
    "lm_head",
    "pre_classifier",
    "proj_out",
    "qa_outputs",
    "score",
    "vocab_layer_norm",
    "vocab_projector",
    "vocab_transform",
];

/// The preset, fitted to one file and one model.
pub struct TransformersPreset<'a> {
    /// The names of the model's tensors.
    names: HashSet<&'a str>,
    /// The paths of the model's layers that hold tensors, themselves or below.
    layers: HashSet<&'a str>,
    /// Adds or drops a base model's prefix, if only one side has it.
    pub prefix: Option<Renaming>,
}

impl<'a> TransformersPreset<'a> {
    pub fn new(in_file: &[&str], in_model: &[&'a str]) -> Self {
        let names: HashSet<&str> = in_model.iter().copied().collect();
        let file_names: HashSet<&str> = in_file.iter().copied().collect();
        let modern = Vec::from_iter(in_file.iter().filter_map(|name| modern_name(name)));
        let unexpected = in_file.iter().copied().chain(modern.iter().map(String::as_str));
        let unexpected = Vec::from_iter(unexpected.filter(|name| !names.contains(name)));
        let missing = Vec::from_iter(in_model.iter().copied().filter(|name| !file_names.contains(name)));
        let matched = in_model.len() - missing.len();
        let (prefixes, gained) = best_prefixes(&unexpected, &missing, 1);
        let prefix = match prefixes[..] {
            // A base model's prefix covers most of the tensors. If two prefixes fit equally well, such as an encoder's
            // and a decoder's, the user must choose.
            [(from, to)] if gained > matched => Some(Renaming::Prefix { from: from.into(), to: to.into() }),
            _ => None,
        };
        let layers = in_model.iter().flat_map(|name| name.match_indices('.').map(|(dot, _)| &name[..dot])).collect();
        Self { names, layers, prefix }
    }

    /// The model's name for a tensor that the file names differently.
    pub fn renamed(&self, name: &str) -> Option<String> {
        if self.names.contains(name) {
            return None;
        }
        let reprefixed = self.reprefixed(name);
        let modern = modern_name(reprefixed.as_deref().unwrap_or(name));
        [reprefixed, modern].into_iter().flatten().find(|name| self.names.contains(name.as_str()))
    }

    /// Whether a tensor of the file is one that the model lacks, and that doesn't matter.
    pub fn ignores(&self, name: &str) -> bool {
        if self.names.contains(name) {
            return false;
        }
        let reprefixed = self.reprefixed(name);
        let layers = Vec::from_iter([name].into_iter().chain(reprefixed.as_deref()).map(layer_of));
        if is_computed(name) {
            return !layers.iter().any(|layer| self.is_a_real_bias(name, layer));
        }
        let is_of_head = name.split('.').next().is_some_and(|first| HEADS.contains(&first));
        let is_of_pooler = name.split('.').take(2).any(|part| part == "pooler");
        (is_of_head || is_of_pooler) && !layers.iter().any(|layer| self.layers.contains(layer))
    }

    /// Whether a tensor of the model that the file lacks doesn't matter.
    pub fn excuses(&self, name: &str) -> bool {
        is_computed(name) && !self.is_a_real_bias(name, layer_of(name))
    }

    /// GPT-2 calls its mask `bias`. In a layer that has a weight, it is a real bias.
    fn is_a_real_bias(&self, name: &str, layer: &str) -> bool {
        name.ends_with(".bias") && self.names.contains(format!("{layer}.weight").as_str())
    }

    fn reprefixed(&self, name: &str) -> Option<String> {
        self.prefix.as_ref()?.apply(name)
    }
}

fn layer_of(name: &str) -> &str {
    name.rsplit_once('.').map_or("", |(layer, _)| layer)
}

fn is_computed(name: &str) -> bool {
    COMPUTED.into_iter().any(|parts| ends_in(name, parts))
}

/// TensorFlow's names for a norm's parameters, in PyTorch's.
fn modern_name(name: &str) -> Option<String> {
    match name.rsplit_once('.')? {
        (layer, "gamma") => Some(format!("{layer}.weight")),
        (layer, "beta") => Some(format!("{layer}.bias")),
        _ => None,
    }
}
