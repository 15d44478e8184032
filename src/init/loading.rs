//! Loads a model whose draws were postponed.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use candle_core::{Result, Tensor, bail};

use super::postponed::PostponedDraw;
use crate::checkpoint::{LoadOptions, LoadReport, Source};
use crate::random::Generator;
use crate::tensor::{contiguous, covers, download, elements, storage_address};
use crate::tree::{Kind, Layer, load_after, tensors};

/// Loads the model, and makes those `draws` that are still needed. The caller reads the tensors named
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
