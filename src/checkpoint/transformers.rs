//! The differences between a checkpoint and a model that `transformers` tolerates.

use std::collections::{BTreeMap, HashMap, HashSet};

use candle_core::Result;

use super::entry::Entry;
use super::renaming::{Renaming, best_prefixes};
use crate::config::{ends_in, layer_of};
use crate::tensor::Named;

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

/// The heads that are one matrix. A model that lacks one may use its embedding in its place.
const OUTPUT_MATRICES: [&str; 3] = ["embed_out", "lm_head", "proj_out"];

/// The preset, fitted to one file and one model.
pub struct TransformersPreset<'a> {
    /// The shapes of the model's tensors, by name.
    shapes: HashMap<&'a str, &'a [usize]>,
    /// The paths of the model's layers that hold tensors, themselves or below.
    layers: HashSet<&'a str>,
    /// Adds or drops a base model's prefix, if only one side has it.
    pub prefix: Option<Renaming>,
}

impl<'a> TransformersPreset<'a> {
    pub fn new(in_file: &[&str], targets: &'a [Named]) -> Self {
        let in_model = Vec::from_iter(targets.iter().map(|(name, _)| name.as_str()));
        let shapes: HashMap<_, _> = targets.iter().map(|(name, tensor)| (name.as_str(), tensor.dims())).collect();
        let file_names: HashSet<&str> = in_file.iter().copied().collect();
        let modern = Vec::from_iter(in_file.iter().filter_map(|name| modern_name(name)));
        let unexpected = in_file.iter().copied().chain(modern.iter().map(String::as_str));
        let unexpected = Vec::from_iter(unexpected.filter(|name| !shapes.contains_key(name)));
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
        Self { shapes, layers, prefix }
    }

    /// The model's name for a tensor that the file names differently.
    pub fn renamed(&self, name: &str) -> Option<String> {
        if self.shapes.contains_key(name) {
            return None;
        }
        let reprefixed = self.reprefixed(name);
        let modern = modern_name(reprefixed.as_deref().unwrap_or(name));
        [reprefixed, modern].into_iter().flatten().find(|name| self.shapes.contains_key(name.as_str()))
    }

    /// Whether a tensor of the file is one that the model lacks, and that can't change its results. `file` has all the
    /// file's tensors, by their names in the model.
    pub fn ignores(&self, name: &str, file: &BTreeMap<&str, &Entry>) -> Result<bool> {
        if self.shapes.contains_key(name) {
            return Ok(false);
        }
        if is_computed(name, file[name].dims()) {
            return Ok(true);
        }
        let reprefixed = self.reprefixed(name);
        let mut layers = [name].into_iter().chain(reprefixed.as_deref()).map(layer_of);
        let is_of_head = name.split('.').next().is_some_and(|first| HEADS.contains(&first));
        let is_of_pooler = name.split('.').take(2).any(|part| part == "pooler");
        if !(is_of_head || is_of_pooler) || layers.any(|layer| !layer.is_empty() && self.layers.contains(layer)) {
            return Ok(false);
        }
        Ok(!self.changes_tied_head(name, file)?)
    }

    /// Whether the logits of a model that uses its embedding as its head would be others with this tensor.
    fn changes_tied_head(&self, name: &str, file: &BTreeMap<&str, &Entry>) -> Result<bool> {
        let entry = file[name];
        if name == "final_logits_bias" {
            return Ok(!entry.is_all_zero()?);
        }
        let layer = layer_of(name);
        let matrix = file.get(format!("{layer}.weight").as_str()).filter(|_| OUTPUT_MATRICES.contains(&layer));
        let Some(matrix) = matrix else { return Ok(false) };
        // Codes of different sizes, or codes and floats, have only their rows in common.
        let is_quantized = |name: &str| file.contains_key(format!("{}.scales", layer_of(name)).as_str());
        let may_be_embedding = |name: &str, dims: &[usize]| {
            let has_its_rows = dims.len() == 2 && name.ends_with("weight") && dims.first() == matrix.dims().first();
            dims == matrix.dims() || has_its_rows && (is_quantized(name) || is_quantized(&format!("{layer}.weight")))
        };
        let embeddings = self.shapes.iter().filter(|(name, dims)| may_be_embedding(name, dims));
        let embeddings = Vec::from_iter(embeddings.map(|(name, _)| name));
        if embeddings.is_empty() {
            return Ok(false);
        }
        if name.ends_with(".bias") {
            return Ok(!entry.is_all_zero()?);
        }
        for embedding in embeddings.into_iter().filter_map(|name| file.get(name)) {
            if embedding.has_same_values(matrix)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether a tensor of the model that the file lacks doesn't matter.
    pub fn excuses(&self, name: &str) -> bool {
        is_computed(name, self.shapes[name])
    }

    fn reprefixed(&self, name: &str) -> Option<String> {
        self.prefix.as_ref()?.apply(name)
    }
}

fn is_computed(name: &str, dims: &[usize]) -> bool {
    // GPT-2 calls its mask `bias`. In any other shape, that is a real one.
    let may_be_mask = matches!(dims, [1, 1, rows, columns] if rows == columns);
    COMPUTED.into_iter().any(|parts| ends_in(name, parts)) && (may_be_mask || !name.ends_with(".bias"))
}

/// TensorFlow's names for a norm's parameters, in PyTorch's.
fn modern_name(name: &str) -> Option<String> {
    match name.rsplit_once('.')? {
        (layer, "gamma") => Some(format!("{layer}.weight")),
        (layer, "beta") => Some(format!("{layer}.bias")),
        _ => None,
    }
}
