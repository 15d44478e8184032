//! Builds a model in order to load it, without ever holding its quantised weights as floats.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use candle_core::{Result, bail};

use super::convert::{failure, is_quantizable, nothing_to_quantize};
use super::matrices::{Matrix, matrices, replace};
use super::options::QuantizeOptions;
use super::stored;
use crate::backend::Weight;
use crate::checkpoint::{Candidate, LoadOptions, LoadReport, Matching, Source, file_error, unsupported_format};
use crate::config::Options;
use crate::init::{PostponedDraw, allocate, load_built, with_placeholders};
use crate::tensor::{storage_address, ties};
use crate::tree::{Kind, Layer, join, quantized_weights, replace_tensors, tensors};

/// [`build_and_load`](crate::build_and_load), for a checkpoint that MLX or bitsandbytes may have quantised. `build`
/// makes the model of floats, and each layer then takes the form that the file has for it.
///
/// While `build` runs, the weights of new `Linear` and `Embedding` layers take no memory. Hold them only in the tree,
/// and cast, copy or take a view of them only afterwards.
pub fn build_and_load<L: Layer>(
    path: impl AsRef<Path>,
    options: &LoadOptions,
    build: impl FnOnce() -> Result<L>,
) -> Result<(L, LoadReport)> {
    build_for(&Source::open(path.as_ref())?, options, None, build)
}

/// [`build_and_load`], which also [quantises](super::quantize) the file's float weights, one at a time. Their scales have the
/// dtype that they are stored in.
pub fn build_and_quantize<L: Layer>(
    path: impl AsRef<Path>,
    options: &LoadOptions,
    quantization: &QuantizeOptions,
    build: impl FnOnce() -> Result<L>,
) -> Result<(L, LoadReport)> {
    let quantization = quantization.checked("quantize")?;
    build_for(&Source::open(path.as_ref())?, options, Some(quantization), build)
}

pub fn build_for<L: Layer>(
    source: &Source,
    options: &LoadOptions,
    quantization: Option<QuantizeOptions>,
    build: impl FnOnce() -> Result<L>,
) -> Result<(L, LoadReport)> {
    let (model, draws) = with_placeholders(build);
    let mut model = model?;
    let report = fill(model.as_layer_mut(), draws, source, options, quantization)?;
    Ok((model, report))
}

fn fill(
    model: &mut dyn Layer,
    draws: Vec<PostponedDraw>,
    source: &Source,
    options: &LoadOptions,
    quantization: Option<QuantizeOptions>,
) -> Result<LoadReport> {
    let matrices = matrices(model);
    let in_file = namesakes(model, source, options)?;
    let mut stored = Vec::new();
    let mut to_quantize = Vec::new();
    for matrix in matrices.iter().filter(|matrix| matrix.weight.quantized().is_none()) {
        let Some(candidate) = matrix.names.iter().find_map(|name| in_file.get(name)) else { continue };
        if let Some(weight) = stored::read(source, candidate, matrix.weight.tensor())? {
            stored.push((matrix, Weight::Quantized(weight)));
        } else if let Some(settings) = quantization.filter(|settings| is_quantizable(matrix, settings))
            && candidate.dims() == matrix.weight.dims()
        {
            to_quantize.push((matrix, candidate, settings));
        }
    }
    replace(model, &stored)?;
    // Before the weights that nothing matched are allocated, which may be all of them.
    source.matching(&tensors(model, Kind::Saved), options)?;
    if let Some(settings) = quantization.filter(|_| stored.is_empty() && to_quantize.is_empty()) {
        return Err(nothing_to_quantize(model, &settings));
    }

    // The ordinary load checks all the names and shapes, but copies none of these.
    let quantized = stored.iter().map(|(matrix, _)| *matrix).chain(to_quantize.iter().map(|(matrix, ..)| *matrix));
    let quantized = Vec::from_iter(quantized);
    let draws = allocate_others(model, draws, &quantized)?;
    let uncopied = names_of(model, &quantized);
    let report = load_built(model, draws, source, options, &uncopied)?;

    let mut changes = Vec::new();
    for (matrix, candidate, settings) in to_quantize {
        let values = candidate.oriented(&candidate.entry.read()?)?;
        let weight = settings.apply(&values, matrix.weight.tensor()).map_err(|cause| failure(matrix, cause))?;
        changes.push((matrix, Weight::Quantized(weight)));
    }
    replace(model, &changes)?;
    Ok(report)
}

/// By the model's names, the file's tensors that have them under the rules, whatever their shapes.
fn namesakes<'a>(
    model: &dyn Layer,
    source: &'a Source,
    options: &LoadOptions,
) -> Result<HashMap<String, Candidate<'a>>> {
    let targets = tensors(model, Kind::Saved);
    let matching = Matching::new(source, &targets, options)?;
    // Even a load that isn't strict would misread some of these.
    if let Some(cause) = unsupported_format(&matching.report.unexpected) {
        return Err(file_error(&source.path, cause));
    }
    Ok(matching.into_namesakes().map(|(index, candidate)| (targets[index].0.clone(), candidate)).collect())
}

/// Those of all the tensors that the model has for these matrices.
fn names_of(model: &dyn Layer, matrices: &[&Matrix]) -> HashSet<String> {
    let mut names = HashSet::from_iter(matrices.iter().flat_map(|matrix| matrix.names.clone()));
    for (path, weight) in quantized_weights(model) {
        if names.contains(&join(&path, "weight")) {
            names.extend(weight.named_parts().map(|(name, _)| join(&path, name)));
        }
    }
    names
}

/// Gives memory to each weight that stays a float. The draws that it returns are those that are still needed.
fn allocate_others(
    model: &mut dyn Layer,
    draws: Vec<PostponedDraw>,
    quantized: &[&Matrix],
) -> Result<Vec<PostponedDraw>> {
    let unneeded = HashSet::<_>::from_iter(quantized.iter().map(|matrix| storage_address(matrix.weight.tensor())));
    let needed = draws.into_iter().filter(|draw| !unneeded.contains(&storage_address(&draw.target)));
    let (of_placeholders, mut draws): (Vec<_>, Vec<_>) = needed.partition(|draw| draw.is_of_placeholder);
    let mut by_placeholder = HashMap::<usize, Vec<PostponedDraw>>::new();
    for draw in of_placeholders {
        by_placeholder.entry(storage_address(&draw.target)).or_default().push(draw);
    }

    let mut replacements = HashMap::new();
    for tie in ties(&tensors(model, Kind::Any)) {
        let Some(own_draws) = by_placeholder.remove(&storage_address(&tie.base().1)) else { continue };
        let placeholder = own_draws[0].target.clone();
        let variable = allocate(own_draws, &mut draws)?;
        for (name, member) in tie.members() {
            if member.layout() != placeholder.layout() {
                bail!("{name} is a view of a weight that isn't loaded yet; take the view in the forward pass")
            }
            replacements.insert(member.id(), if member.track_op() { variable.clone() } else { variable.detach() });
        }
    }
    replace_tensors(model, &replacements)?;
    Ok(draws)
}
