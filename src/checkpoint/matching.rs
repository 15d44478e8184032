//! Pairs a file's tensors with a model's, and explains what doesn't fit.

use std::collections::{BTreeMap, HashMap, HashSet};

use candle_core::{Result, Tensor, TensorId};

use super::error::file_error;
use super::file::Entry;
use super::load_options::{LoadOptions, LoadReport};
use super::source::Source;
use crate::tensor::storage_address;

/// PyTorch's BatchNorm counts its batches, and candle's doesn't.
const TOLERATED: &str = "num_batches_tracked";

pub struct Matched<'a> {
    /// Each tensor to fill, once.
    pub pairs: Vec<(&'a Entry, &'a Tensor)>,
    pub report: LoadReport,
    /// Why a strict load must fail.
    pub complaint: Option<String>,
}

pub fn pair_up<'a>(source: &'a Source, targets: &'a [(String, Tensor)], options: &LoadOptions) -> Result<Matched<'a>> {
    let refuse = |cause: String| Err(file_error(&source.path, cause));
    let mut entries = BTreeMap::new();
    for (name, entry) in &source.entries {
        if let Some((other, _)) = entries.insert(options.renamed(name), (name, entry)) {
            return refuse(format!("renaming gives {other:?} and {name:?} the same name"));
        }
    }

    let mut pairs = Vec::new();
    let mut report = LoadReport::default();
    let mut shapes = Vec::new();
    let mut filled: HashMap<TensorId, (&str, &Entry)> = HashMap::new();
    let mut absent = Vec::new();
    let mut misshapen = HashSet::new();
    for (name, target) in targets {
        let Some((_, entry)) = entries.remove(name) else {
            absent.push((name, target.id()));
            continue;
        };
        if entry.dims() != target.dims() {
            shapes.push(format!("{name} is {:?} in the file and {:?} in the model", entry.dims(), target.dims()));
            report.mismatched.push(name.clone());
            misshapen.insert(target.id());
            continue;
        }
        entry.dtype()?;
        if !target.is_contiguous() {
            // A view of another tensor, such as a tied transpose, is filled through that one.
            let is_base =
                |(_, base): &(String, Tensor)| base.is_contiguous() && storage_address(base) == storage_address(target);
            if !targets.iter().any(is_base) {
                return refuse(format!("{name} can't be loaded, because the model holds it as a strided view"));
            }
            report.loaded.push(name.clone());
            continue;
        }
        match filled.insert(target.id(), (name, entry)) {
            None => pairs.push((entry, target)),
            Some((_, twin)) if twin.has_same_values(entry)? => {}
            Some((other, _)) => {
                return refuse(format!("{other} and {name} are tied in the model but differ in the file"));
            }
        }
        report.loaded.push(name.clone());
    }

    let matters = |name: &String| name.rsplit('.').next() != Some(TOLERATED);
    for (name, id) in absent {
        if filled.contains_key(&id) {
            report.loaded.push(name.clone());
        } else if matters(name) && !misshapen.contains(&id) {
            report.missing.push(name.clone());
        }
    }
    report.unexpected = entries.into_keys().filter(matters).collect();
    Ok(Matched { pairs, complaint: complaint(&report, &shapes), report })
}

fn complaint(report: &LoadReport, shapes: &[String]) -> Option<String> {
    let lists = [("missing", &report.missing[..]), ("unexpected", &report.unexpected[..]), ("wrong shape", shapes)];
    let lines = lists.iter().filter(|(_, names)| !names.is_empty());
    let lines = lines.map(|(kind, names)| format!("\n  {kind}: {}", names.join(", ")));
    let text: String = lines.chain(hint(&report.missing, &report.unexpected)).collect();
    (!text.is_empty()).then(|| format!("the checkpoint does not fit the model{text}"))
}

/// Suggests the renaming that would pair up the most names.
fn hint(missing: &[String], unexpected: &[String]) -> Option<String> {
    let strip = best_prefix(unexpected, missing).map(|(count, prefix)| (count, format!("strip_prefix({prefix:?})")));
    let add = best_prefix(missing, unexpected).map(|(count, prefix)| (count, format!("rename(\"\", {prefix:?})")));
    let (count, call) = strip.max(add)?;
    Some(format!("\n  hint: LoadOptions::default().{call} would match {count} more"))
}

/// The prefix that turns the most of `short` into names of `long`, and how many.
fn best_prefix<'a>(long: &'a [String], short: &[String]) -> Option<(usize, &'a str)> {
    const MAX_SEGMENTS: usize = 8;
    let short: HashSet<&str> = short.iter().map(String::as_str).collect();
    let mut counts = BTreeMap::new();
    for name in long {
        let splits = name.match_indices('.').take(MAX_SEGMENTS).map(|(dot, _)| name.split_at(dot + 1));
        for (prefix, _) in splits.filter(|(_, rest)| short.contains(rest)) {
            *counts.entry(prefix).or_default() += 1;
        }
    }
    counts.into_iter().map(|(prefix, count)| (count, prefix)).max()
}
