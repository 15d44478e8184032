//! Follows shapes through a config, as far as they are known.
//!
//! A config doesn't give its input's shape, so every rank is tried. A layer is refused if it fits none of the shapes
//! that got through the layers before it.

use super::config::{LayerConfig, ModelConfig, at_layer};
use crate::config::{Checked, Invalid};
use crate::layer::outline::{Dims, check_rank};

/// The most dimensions that an input is tried with. A shape that grows to more than twice as many is given up.
const MAX_RANK: usize = 16;

pub fn check(config: &ModelConfig) -> Checked {
    through_model(config, (1..=MAX_RANK).map(|rank| vec![None; rank]).collect()).map(drop)
}

fn through_model(config: &ModelConfig, shapes: Vec<Dims>) -> Checked<Vec<Dims>> {
    let mut layers = config.layers.iter().enumerate();
    layers.try_fold(shapes, |shapes, (index, layer)| through_layer(layer, shapes).map_err(at_layer(index)))
}

fn through_layer(layer: &LayerConfig, shapes: Vec<Dims>) -> Checked<Vec<Dims>> {
    if let LayerConfig::Sequential(nested) = layer {
        return through_model(nested, shapes);
    }
    let name = layer.type_name();
    let options = layer.options();
    options.check()?;
    let misfit = |dims: &Dims, cause: String| {
        Invalid::new(format!("{name} gets the shape {} from the layers before it, but {cause}", printed(dims)))
    };
    let of_fitting_rank = |dims: Dims| match check_rank(options, dims.len()) {
        Ok(()) => Ok(dims),
        Err(cause) => Err(misfit(&dims, cause)),
    };
    let output_of = |dims: Dims| options.output_dims(dims.clone()).map_err(|cause| misfit(&dims, cause));
    let inputs = those_that_fit(shapes, of_fitting_rank)?;
    let mut outputs = those_that_fit(inputs, output_of)?;
    // With none left, nothing more is checked.
    outputs.retain(|dims| dims.len() <= 2 * MAX_RANK);
    Ok(outputs)
}

/// The outputs of the shapes that `through` accepts. If it accepts none, the error is that of the likeliest input: the
/// one with a batch, and with no needless dimensions.
fn those_that_fit(shapes: Vec<Dims>, through: impl Fn(Dims) -> Checked<Dims>) -> Checked<Vec<Dims>> {
    let likeliest = shapes.iter().position(|dims| matches!(dims[..], [None, _, ..])).unwrap_or(0);
    let mut fitting = Vec::new();
    let mut errors = Vec::new();
    for dims in shapes {
        match through(dims) {
            Ok(output) => fitting.push(output),
            Err(error) => errors.push(error),
        }
    }
    if fitting.is_empty() && !errors.is_empty() {
        return Err(errors.swap_remove(likeliest));
    }
    Ok(fitting)
}

fn printed(dims: &Dims) -> String {
    let sizes = Vec::from_iter(dims.iter().map(|size| size.map_or("?".into(), |size| size.to_string())));
    format!("[{}]", sizes.join(", "))
}
