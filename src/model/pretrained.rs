//! Builds a model in order to load it.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::path::Path;

use candle_core::{Result, Tensor, bail};

use crate::checkpoint::{LoadOptions, LoadReport, Source};
use crate::init::{PostponedDraw, postponing};
use crate::random::Generator;
use crate::tensor::{contiguous, covers, download, elements, storage_address};
use crate::tree::{Kind, Layer, load_after, tensors};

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

/// Loads a model whose `draws` were postponed, and makes those that are still needed. The caller reads the tensors named
/// in `uncopied` itself.
pub fn load_built(
    model: &mut dyn Layer,
    draws: Vec<PostponedDraw>,
    source: &Source,
    options: &LoadOptions,
    uncopied: &HashSet<String>,
) -> Result<LoadReport> {
    let report = load_after(model, source, options, uncopied, |overwritten| draw_unloaded(draws, overwritten))?;
    let loaded: HashSet<&String> = report.loaded.iter().collect();
    for (name, tensor) in tensors(model, Kind::Any) {
        if !loaded.contains(&name) && tensor.dtype().is_float() && count_nan(&tensor)? > 0 {
            bail!(
                "{name} was neither loaded nor initialised: it is a copy of a weight that wasn't drawn yet, or was only partly set; \
                 cast, move or copy the model after `build_and_load`"
            )
        }
    }
    Ok(report)
}

fn draw_unloaded(draws: Vec<PostponedDraw>, overwritten: Vec<&Tensor>) -> Result<()> {
    let by_storage: HashMap<usize, &Tensor> =
        overwritten.into_iter().map(|tensor| (storage_address(tensor), tensor)).collect();
    let mut is_blank = HashMap::new();
    for PostponedDraw { init, target, seed, .. } in draws {
        let storage = storage_address(&target);
        if by_storage.get(&storage).is_some_and(|whole| covers(whole, &target)) {
            continue;
        }
        // A storage's first draw covers all of it. If it is no longer all NaN, the closure has filled it, perhaps from
        // another file.
        if let Entry::Vacant(unseen) = is_blank.entry(storage) {
            unseen.insert(count_nan(&target)? == target.elem_count());
        }
        if is_blank[&storage] {
            init.fill(&target, &mut Generator::new(seed))?;
        }
    }
    Ok(())
}

fn count_nan(tensor: &Tensor) -> Result<usize> {
    const CHUNK: usize = 1 << 17;
    let flat = contiguous(&download(&tensor.detach())?)?.flatten_all()?;
    let mut count = 0;
    for start in (0..flat.elem_count()).step_by(CHUNK) {
        let chunk = flat.narrow(0, start, CHUNK.min(flat.elem_count() - start))?;
        count += elements::<f32>(&chunk)?.iter().filter(|value| value.is_nan()).count();
    }
    Ok(count)
}
