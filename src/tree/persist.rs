//! Saves and loads a tree: its tensors, and the state of the layers that draw random numbers.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use candle_core::{Error, Result, Tensor, bail};
use serde::{Deserialize, Serialize};

use super::layer::Layer;
use super::rebind;
use super::walk::{self, Kind};
use crate::backend::Format;
use crate::checkpoint::{Load, LoadOptions, LoadReport, Records, SaveOptions, Source, file_error, save_with_records};
use crate::random::Stream;
use crate::tensor::elements;

/// It is a record and not a tensor, so that PyTorch's strict loading doesn't meet it.
const RANDOM_STATE: &str = "random_state";

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StreamState {
    seed: u64,
    calls: u64,
    /// Layers that are clones of one another count their calls together, and have the same number here.
    counter: usize,
}

#[inline(never)]
pub fn save(layer: &dyn Layer, path: &Path, options: &SaveOptions) -> Result<()> {
    let records = records_of(layer)?;
    save_with_records(&walk::tensors(layer, Kind::Saved), path, options, records)
}

/// What a file has of a layer beside its tensors. It fails for one that must not be saved.
pub fn records_of(layer: &dyn Layer) -> Result<Records> {
    check_serializable(layer)?;
    walk::check_ties(layer)?;
    let modules = walk::modules_where(layer, Layer::is_serializable);
    let mut states = BTreeMap::new();
    let mut counters = HashMap::new();
    for (path, stream) in modules.iter().filter_map(|(path, layer)| Some((path, layer.stream()?))) {
        let next = counters.len();
        let counter = *counters.entry(stream.identity()).or_insert(next);
        let (seed, calls) = stream.position();
        states.insert(path, StreamState { seed, calls, counter });
    }

    let mut records = Vec::from_iter(layer.config_record().map(|config| ("config", config)));
    if !states.is_empty() {
        records.push((RANDOM_STATE, serde_json::to_string(&states).map_err(Error::wrap)?));
    }
    Ok(records)
}

#[inline(never)]
pub fn load(layer: &mut dyn Layer, path: &Path, options: &LoadOptions) -> Result<LoadReport> {
    load_from(layer, &Source::open(path)?, options)
}

pub fn load_from(layer: &mut dyn Layer, source: &Source, options: &LoadOptions) -> Result<LoadReport> {
    load_after(layer, source, options, &HashSet::new(), |_| Ok(()))
}

/// Runs `preparation` between the checks and the copies, on the tensors that will be overwritten. Those named in
/// `uncopied` are only checked.
pub fn load_after(
    layer: &mut dyn Layer,
    source: &Source,
    options: &LoadOptions,
    uncopied: &HashSet<String>,
    preparation: impl FnOnce(Vec<&Tensor>) -> Result<()>,
) -> Result<LoadReport> {
    check_serializable(layer)?;
    let states: Option<BTreeMap<String, StreamState>> =
        if options.random_state { source.record(RANDOM_STATE)? } else { None };

    rebind::make_fillable(layer, uncopied)?;
    let targets = walk::tensors(layer, Kind::Saved);
    let load = source.prepare_except(&targets, options, uncopied)?;
    check_quantized(layer, &load, source)?;
    let renamed = |(path, state): (String, _)| (load.renamed_layer(&path), state);
    let states: HashMap<String, StreamState> = states.into_iter().flatten().map(renamed).collect();
    preparation(load.targets().collect())?;
    let report = load.run()?;

    let mut restored: HashMap<usize, Stream> = HashMap::new();
    walk::apply(layer, "", &mut |path, layer| {
        if let (Some(stream), Some(&state)) = (layer.stream_mut(), states.get(path)) {
            let shared = restored.entry(state.counter).or_insert_with(|| stream.resumed((state.seed, state.calls)));
            *stream = shared.clone();
        }
        Ok(())
    })?;
    Ok(report)
}

/// A quantised weight's tensors mean something only together, and by the settings that it was made with.
fn check_quantized(layer: &dyn Layer, load: &Load, source: &Source) -> Result<()> {
    let entries = load.entries();
    for (path, weight) in walk::quantized_weights(layer) {
        if !weight.parts().iter().any(|part| entries.contains_key(&part.id())) {
            continue;
        }
        for (name, part) in weight.named_parts() {
            let fits = match entries.get(&part.id()) {
                Some(entry) if Format::is_setting(name) => elements::<f64>(&entry.read()?)? == elements::<f64>(part)?,
                entry => entry.is_some(),
            };
            if !fits {
                let name = walk::join(&path, name);
                return Err(file_error(
                    &source.path,
                    format_args!("its {name} is not like the model's; use `quant::build_and_load`"),
                ));
            }
        }
    }
    Ok(())
}

fn check_serializable(layer: &dyn Layer) -> Result<()> {
    if !layer.is_serializable() {
        bail!("{} is not serializable", layer.name())
    }
    Ok(())
}
