//! Quantises a model in memory, and undoes that.

use std::collections::BTreeMap;

use candle_core::{Error, Result};

use super::matrices::{Matrix, matrices, replace};
use super::options::QuantizeOptions;
use crate::backend::{Format, Weight};
use crate::config::Options;
use crate::tree::{Layer, check_ties, quantized_weights};

/// Quantises the weight of each [`Linear`](crate::Linear) and [`Embedding`](crate::Embedding), as mlx-lm does, and so
/// freezes it. Build the optimiser afterwards. Tied weights stay tied.
///
/// It leaves alone a weight that is quantised already, one whose rows aren't a whole number of groups, one that some
/// other kind of layer holds too, and [LoRA](crate::lora) adapters. Finding nothing to quantise is an error.
pub fn quantize(model: &mut dyn Layer, options: &QuantizeOptions) -> Result<()> {
    let options = options.checked("quantize")?;
    check_ties(model)?;
    let matrices = matrices(model);
    let mut changes = Vec::new();
    for matrix in matrices.iter().filter(|matrix| is_quantizable(matrix, &options)) {
        let values = matrix.weight.tensor();
        let weight = options.apply(values, values).map_err(|cause| failure(matrix, cause))?;
        changes.push((matrix, Weight::Quantized(weight)));
    }
    if changes.is_empty() {
        return Err(nothing_to_quantize(model, &options));
    }
    replace(model, &changes)
}

/// Gives each quantised weight's layers its values as floats. They stay frozen until [`unfreeze`](Layer::unfreeze).
pub fn dequantize(model: &mut dyn Layer) -> Result<()> {
    check_ties(model)?;
    let matrices = matrices(model);
    let mut changes = Vec::new();
    for matrix in &matrices {
        if let Some(weight) = matrix.weight.quantized() {
            changes.push((matrix, Weight::Float(weight.dequantize()?)));
        }
    }
    replace(model, &changes)
}

/// The format of each layer whose weight is quantised, by its path.
pub fn formats(model: &dyn Layer) -> BTreeMap<String, Format> {
    quantized_weights(model).into_iter().map(|(path, weight)| (path, weight.format())).collect()
}

pub(super) fn is_quantizable(matrix: &Matrix, options: &QuantizeOptions) -> bool {
    matrix.weight.quantized().is_none() && options.fits(matrix.weight.dims())
}

pub(super) fn failure(matrix: &Matrix, cause: Error) -> Error {
    Error::msg(format!("{} can't be quantised: {cause}", matrix.names[0]))
}

pub(super) fn nothing_to_quantize(model: &dyn Layer, options: &QuantizeOptions) -> Error {
    Error::msg(format!(
        "quantize: this {} has no Linear or Embedding of floats whose rows are a multiple of {} long",
        model.name(),
        options.group_size
    ))
}
