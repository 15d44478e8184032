//! The folders that PEFT reads and writes.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use candle_core::{Result, Tensor, bail};

use super::attach::{Adapted, adapted_layers};
use super::mlx_folder;
use super::peft_config::{self, PREFIX};
use super::plan::{Plan, named_tensors};
use crate::checkpoint::names::{ADAPTER_CONFIG as CONFIG, ADAPTER_WEIGHTS as WEIGHTS, is_first_factor};
use crate::checkpoint::{FileSet, Folder, LoadOptions, Source, add_tensors, file_error};
use crate::config::listing;
use crate::layer::adapter::AdapterOrigin;
use crate::random::Generator;
use crate::tensor::Named;
use crate::tree::{Kind, Layer, check_ties, join, tensors};

const PICKLED_WEIGHTS: &str = "adapter_model.bin";

/// Attaches the adapters of a folder that PEFT, mlx-lm or [`save`] wrote, ready to train, and freezes the rest of the
/// model.
///
/// The model's paths must be those of PEFT's base model. Loading is strict, and if it fails nothing changes. An option
/// that this crate lacks, such as `rank_pattern`, is an error. Embeddings that PEFT saved beside the adapters are loaded in
/// place, so a clone of the model gets them too. The mode stays as it was: call [`eval`](Layer::eval) to predict.
pub fn load(model: &mut dyn Layer, folder: impl AsRef<Path>) -> Result<()> {
    let folder = Folder::open(folder.as_ref())?;
    if mlx_folder::holds_adapters(&folder)? {
        return mlx_folder::load(model, &folder);
    }
    let config = folder.path().join(CONFIG);
    let options = peft_config::read(&folder)?;
    let has_only_a_pickle = !folder.has(WEIGHTS)? && folder.has(PICKLED_WEIGHTS)?;
    // Opening a pickle fails, with advice on converting it.
    let source = Source::file_in(&folder, if has_only_a_pickle { PICKLED_WEIGHTS } else { WEIGHTS })?;
    // A small file must not be able to ask for huge adapters.
    if !source.entries.values().any(|entry| entry.dims().contains(&options.r)) {
        return Err(file_error(&config, format_args!("r is {}, but no tensor of {WEIGHTS} has that rank", options.r)));
    }
    let plan = Plan::new(model, &options, &mut Generator::default()).map_err(|cause| file_error(&config, cause))?;

    let mut targets: HashMap<String, Tensor> =
        plan.tensors().into_iter().map(|(name, tensor)| (key(&name), tensor)).collect();
    check_some_paths_match(&source, &targets)?;
    // PEFT saves the embeddings too, where they are a target or were resized.
    let mut overwritten = Vec::new();
    for (name, tensor) in tensors(model, Kind::Saved) {
        let keys = [key(&name), key(&within_base_layer(&name))];
        if let Some(key) = keys.into_iter().find(|key| source.entries.contains_key(key) && !targets.contains_key(key)) {
            targets.insert(key, tensor);
            overwritten.push(name);
        }
    }
    let mut targets = Vec::from_iter(targets);
    targets.sort_by(|(first, _), (second, _)| first.cmp(second));
    // With the embeddings, PEFT also saves both copies inside its wrapper of any that are trained whole.
    let rules = LoadOptions::default().ignore("*.original_module").ignore("*.modules_to_save");
    source.load_without_hints(&targets, &rules)?;
    plan.apply(model, overwritten)
}

/// A model often lacks the path prefix of PEFT's base model, and `LoadOptions::transformers` tolerated that when the
/// base was loaded.
fn check_some_paths_match(source: &Source, targets: &HashMap<String, Tensor>) -> Result<()> {
    let is_adapter = |key: &&String| is_first_factor(key);
    if let Some(in_file) = source.entries.keys().filter(is_adapter).min()
        && let Some(wanted) = targets.keys().filter(is_adapter).min()
        && !targets.keys().filter(is_adapter).any(|key| source.entries.contains_key(key))
    {
        let cause = format_args!(
            "it has {in_file}, where this model needs {wanted}; the model's paths must be those of PEFT's base model, \
             prefix included, and `impl_layer!` can rename a field"
        );
        return Err(file_error(&source.path, cause));
    }
    Ok(())
}

/// Writes the adapters and the `modules_to_save`, as `PeftModel.from_pretrained` reads them. The folder is made if it
/// is missing, and the two files replace any old ones as one.
///
/// Any other parameter that is trainable is an error, since the folder has no place for it.
pub fn save(model: &dyn Layer, folder: impl AsRef<Path>) -> Result<()> {
    let folder = folder.as_ref();
    let files = PeftFiles::of(model)?;
    let write = || -> Result<()> {
        let mut set = FileSet::begin(folder)?;
        files.add_to(&mut set)?;
        set.commit()
    };
    write().map_err(|cause| file_error(folder, cause))
}

/// What PEFT's two files hold for a model.
pub struct PeftFiles {
    origin: Arc<AdapterOrigin>,
    /// Under PEFT's keys.
    tensors: Vec<Named>,
}

impl PeftFiles {
    pub fn of(model: &dyn Layer) -> Result<Self> {
        let adapted = adapted_layers(model)?;
        let origin = adapted[0].adapter.origin.clone();
        let has_the_same_paths = adapted.iter().map(|layer| &layer.path).eq(&origin.targets);
        let has_one_origin = adapted.iter().all(|layer| Arc::ptr_eq(&layer.adapter.origin, &origin));
        if !has_the_same_paths || !has_one_origin {
            bail!(
                "lora: the adapters were not attached to this {} as a whole; save the layer that they were attached to",
                model.name()
            )
        }
        check_ties(model)?;
        let tensors = tensors_to_save(model, &adapted, &origin.extra_tensors)?;
        check_holds_all_that_trains(model, &tensors)?;
        Ok(Self { origin, tensors })
    }

    /// The paths that the tensors have in the model.
    pub fn paths(&self) -> HashSet<String> {
        self.tensors.iter().map(|(key, _)| path_of_key(key)).collect()
    }

    pub fn add_to(&self, set: &mut FileSet) -> Result<()> {
        if mlx_folder::holds_adapters(set.folder())? {
            bail!("it holds mlx-lm's adapters, whose {CONFIG} would be lost; give another folder")
        }
        set.write_json(CONFIG, &self.origin.config)?;
        add_tensors(set, WEIGHTS, &self.tensors, &BTreeMap::new(), Vec::new())
    }
}

/// The adapters' factors and the base model's `extra_tensors`, under PEFT's keys.
fn tensors_to_save(model: &dyn Layer, adapted: &[Adapted], extra_tensors: &[String]) -> Result<Vec<Named>> {
    let mut saved: Vec<Named> = Vec::new();
    for Adapted { path, adapter, .. } in adapted {
        saved.extend(named_tensors(path, adapter));
    }
    let by_path: HashMap<&str, &Adapted> = adapted.iter().map(|layer| (layer.path.as_str(), layer)).collect();
    let mut all: HashMap<String, Tensor> = tensors(model, Kind::Saved).into_iter().collect();
    for name in extra_tensors {
        let Some(tensor) = all.remove(name) else { bail!("lora: {name} is to be saved, but has left the model") };
        match name.rsplit_once('.').and_then(|(path, _)| by_path.get(path)) {
            Some(owner) if owner.weight.active_adapter().is_none() => {
                bail!("lora: {name} is to be saved without its adapter's update; call `lora::unmerge` first")
            }
            Some(_) => saved.push((within_base_layer(name), tensor)),
            None => saved.push((name.clone(), tensor)),
        }
    }
    Ok(saved.into_iter().map(|(name, tensor)| (key(&name), tensor)).collect())
}

fn check_holds_all_that_trains(model: &dyn Layer, saved: &[Named]) -> Result<()> {
    let ids = HashSet::<_>::from_iter(saved.iter().map(|(_, tensor)| tensor.id()));
    let mut left_out = model.named_parameters();
    left_out.retain(|(_, tensor)| tensor.is_variable() && !ids.contains(&tensor.id()));
    if !left_out.is_empty() {
        bail!(
            "lora: the folder would lack the trainable {}; name their layers in modules_to_save when attaching, or \
             save the whole model",
            listing(&Vec::from_iter(left_out.into_iter().map(|(name, _)| name)))
        )
    }
    Ok(())
}

/// The path in the model of the tensor that [`PeftFiles`] has under `key`.
pub fn path_of_key(key: &str) -> String {
    let path = key.strip_prefix(PREFIX).unwrap_or(key);
    match path.rsplit_once(".base_layer.") {
        Some((layer, own)) if !own.contains('.') => join(layer, own),
        _ => path.into(),
    }
}

fn key(name: &str) -> String {
    format!("{PREFIX}{name}")
}

/// PEFT's name for an adapted layer's own tensor.
fn within_base_layer(name: &str) -> String {
    let (layer, own) = name.rsplit_once('.').unwrap_or(("", name));
    join(layer, &format!("base_layer.{own}"))
}
