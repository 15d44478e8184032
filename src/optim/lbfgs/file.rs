//! The file of an L-BFGS optimiser. `docs/checkpoints.md` describes it.

use std::path::Path;

use candle_core::{Error, Result, Tensor};
use serde::{Deserialize, Serialize};

use super::history::{History, Pair};
use super::options::LBFGSOptions;
use crate::backend::dense;
use crate::checkpoint::{SaveOptions, Source, file_error, save_with_records};
use crate::config::Options;
use crate::optim::base::AnyOptimizer;
use crate::optim::state_file::{Fingerprint, named};
use crate::tensor::{Named, crc32_of, upload};
use crate::tree::Layer;

const RECORD: &str = "lbfgs";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Record {
    options: LBFGSOptions,
    /// In the order in which the vectors have them.
    parameters: Vec<(String, Fingerprint)>,
    /// The checksum of the tensors, in the order of [`names`].
    state_crc32: u32,
}

/// Those of the first `count` vectors: the latest move and the gradient before it, and then each pair.
fn names(count: usize) -> impl Iterator<Item = String> {
    let pairs = (0..).flat_map(|pair| [format!("old_stps.{pair}"), format!("old_dirs.{pair}")]);
    ["prev_step".into(), "prev_flat_grad".into()].into_iter().chain(pairs).take(count)
}

fn fingerprints(holder: &AnyOptimizer, model: &dyn Layer) -> Result<Vec<(String, Fingerprint)>> {
    let slots = named(&holder.slots, model, "LBFGS")?;
    slots.into_iter().map(|(name, slot)| Ok((name, Fingerprint::of(&slot.weight)?))).collect()
}

pub fn save(
    path: &Path,
    options: LBFGSOptions,
    history: &History,
    holder: &AnyOptimizer,
    model: &dyn Layer,
) -> Result<()> {
    let pairs = history.pairs.iter().flat_map(|pair| [&pair.movement, &pair.gradient_change]);
    let vectors = Vec::from_iter(history.latest.iter().flatten().chain(pairs).cloned());
    let state_crc32 = crc32_of(vectors.iter().cloned().map(Ok))?;
    let record = Record { options: options.checked("LBFGS")?, parameters: fingerprints(holder, model)?, state_crc32 };
    let tensors: Vec<Named> = names(vectors.len()).zip(vectors).collect();
    let records = vec![(RECORD, serde_json::to_string(&record).map_err(Error::wrap)?)];
    save_with_records(&tensors, path, &SaveOptions::default(), records)
}

/// The vectors get the shape, the dtype and the device of `like`.
pub fn load(path: &Path, like: &Tensor, holder: &AnyOptimizer, model: &dyn Layer) -> Result<(LBFGSOptions, History)> {
    let source = Source::open(path)?;
    let Some(record) = source.record::<Record>(RECORD)? else {
        return Err(file_error(path, "the file holds no state of LBFGS"));
    };
    if record.parameters != fingerprints(holder, model)? {
        return Err(file_error(path, "the state was saved beside other weights; load the model first"));
    }
    let read = |name: String| match source.entries.get(&name).filter(|entry| entry.dims() == like.dims()) {
        Some(entry) => entry.read(),
        None => Err(file_error(path, format_args!("the file is damaged: it has no {name} of shape {:?}", like.dims()))),
    };
    let vectors: Vec<Tensor> = names(source.entries.len().next_multiple_of(2)).map(read).collect::<Result<_>>()?;
    if crc32_of(vectors.iter().cloned().map(Ok))? != record.state_crc32 {
        return Err(file_error(path, "the file is damaged: its tensors don't have their checksum"));
    }

    let placed = |vector: &Tensor| dense(&upload(vector, like.device())?, like.dtype());
    let mut history = History::default();
    for [first, second] in vectors.as_chunks().0 {
        let [first, second] = [placed(first)?, placed(second)?];
        match history.latest {
            None => history.latest = Some([first, second]),
            Some(_) => history.pairs.push_back(Pair::new(first, second)?),
        }
    }
    Ok((record.options, history))
}
