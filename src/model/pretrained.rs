//! Builds a model in order to load it.

use std::collections::HashSet;
use std::path::Path;

use candle_core::Result;

use crate::checkpoint::{LoadOptions, LoadReport, Source};
use crate::init::{load_built, postponing};
use crate::tree::Layer;

/// Builds a model and loads a checkpoint into it, without drawing the weights that the checkpoint has.
///
/// While `build` runs, the random parameters of this crate's layers and of
/// [`Init::var_builder`](crate::Init::var_builder) are NaN. Those that the file doesn't fill are then drawn as their
/// layers ask, from seeds that their generator gave. So build in the final dtype and on the final device, and compute
/// nothing from the weights: what is made of them there is NaN, and an error if it stays so in the tree.
///
/// ```
/// use candle_core::{DType, Device};
/// use candle_layers::{Generator, LoadOptions, ModelConfig, build_and_load};
///
/// let config = ModelConfig::from_file("models/digits/config.json")?;
/// let build = || config.build(DType::F32, &Device::Cpu, &mut Generator::new(0));
/// let (model, report) = build_and_load("models/digits", &LoadOptions::default(), build)?;
/// println!("{report}");
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn build_and_load<L: Layer>(
    path: impl AsRef<Path>,
    options: &LoadOptions,
    build: impl FnOnce() -> Result<L>,
) -> Result<(L, LoadReport)> {
    build_for(&Source::open(path.as_ref())?, options, build)
}

pub fn build_for<L: Layer>(
    source: &Source,
    options: &LoadOptions,
    build: impl FnOnce() -> Result<L>,
) -> Result<(L, LoadReport)> {
    let (model, draws) = postponing(build);
    let mut model = model?;
    let report = load_built(model.as_layer_mut(), draws, source, options, &HashSet::new())?;
    Ok((model, report))
}
