//! Loading into existing tensors: first every check, then the copies.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use candle_core::{Result, Tensor, TensorId};

use super::entry::Entry;
use super::error::file_error;
use super::load_options::LoadOptions;
use super::load_report::LoadReport;
use super::matching::Matching;
use super::mismatch::{describe_mismatches, explain};
use super::source::Source;
use crate::tensor::{Footprint, Named, bytes, contiguous, convert, covers, storage_order, ties};

/// A load that has passed its checks. Only a failure of the disk or the device can stop it.
pub struct Load<'a> {
    fills: Vec<Fill<'a>>,
    matching: Matching<'a>,
}

/// One of the file's tensors, and the model's tensor to copy it into, viewed in the same shape.
struct Fill<'a> {
    name: &'a str,
    entry: &'a Entry,
    target: Tensor,
}

impl Source {
    /// Fills `targets`, where a tied tensor stands once under each of its names.
    pub fn load_into(&self, targets: &[Named], options: &LoadOptions) -> Result<LoadReport> {
        self.prepare(targets, options)?.run()
    }

    /// A strict [`load_into`](Self::load_into), whose error suggests no rules. It is for APIs that take no
    /// `LoadOptions`.
    pub fn load_without_hints(&self, targets: &[Named], options: &LoadOptions) -> Result<()> {
        let matching = Matching::new(self, targets, options)?;
        if matching.mismatch_count() > 0 {
            return Err(file_error(&self.path, describe_mismatches(&matching)));
        }
        self.load_into(targets, options).map(drop)
    }

    /// The first of a load's checks: the names and the shapes.
    pub fn matching<'a>(&'a self, targets: &[Named], options: &LoadOptions) -> Result<Matching<'a>> {
        let matching = Matching::new(self, targets, options)?;
        if options.strict && matching.mismatch_count() > 0 {
            return Err(file_error(&self.path, explain(&matching, self, targets, options)));
        }
        Ok(matching)
    }

    /// The checks of [`load_into`](Self::load_into).
    pub fn prepare<'a>(&'a self, targets: &'a [Named], options: &LoadOptions) -> Result<Load<'a>> {
        self.prepare_except(targets, options, &HashSet::new())
    }

    /// The same, for a caller that reads the tensors named in `uncopied` itself.
    pub fn prepare_except<'a>(
        &'a self,
        targets: &'a [Named],
        options: &LoadOptions,
        uncopied: &HashSet<String>,
    ) -> Result<Load<'a>> {
        let matching = self.matching(targets, options)?;
        let mut fills = Vec::new();
        for tie in ties(targets) {
            let mut provided = Vec::new();
            for (index, (name, target)) in tie.indexes().zip(tie.members()) {
                if let Some(candidate) = &matching.candidates[index] {
                    candidate.entry.check_fits(target.dtype())?;
                    provided.push(Fill { name, entry: candidate.entry, target: candidate.oriented(target)? });
                }
            }
            fills.extend(self.needed(provided)?.into_iter().filter(|fill| !uncopied.contains(fill.name)));
        }
        if let Some(Fill { name, .. }) = fills.iter().find(|fill| !fill.is_writable()) {
            let cause = format!("{name} can't be loaded, because the model holds it as a strided view");
            return Err(file_error(&self.path, cause));
        }
        Ok(Load { fills, matching })
    }

    /// For one group of tied tensors, the fewest fills that write all of it. Fills that overlap must agree.
    fn needed<'a>(&self, mut provided: Vec<Fill<'a>>) -> Result<Vec<Fill<'a>>> {
        // Those that are likeliest to cover the others go first.
        provided
            .sort_by_key(|fill| Reverse((fill.is_writable(), fill.target.elem_count(), fill.target.is_contiguous())));
        let mut needed: Vec<Fill> = Vec::new();
        for fill in provided {
            for earlier in &needed {
                if !earlier.agrees_with(&fill)? {
                    let cause =
                        format!("{} and {} are tied in the model but differ in the file", earlier.name, fill.name);
                    return Err(file_error(&self.path, cause));
                }
            }
            if !needed.iter().any(|earlier| covers(&earlier.target, &fill.target)) {
                needed.push(fill);
            }
        }
        Ok(needed)
    }
}

impl Fill<'_> {
    /// False for a view with gaps or repeated elements.
    fn is_writable(&self) -> bool {
        storage_order(&self.target).is_some()
    }

    /// Whether `other` has the same value for each element that both would write. One that can't be written is
    /// refused later, and agrees with any other layout.
    fn agrees_with(&self, other: &Self) -> Result<bool> {
        if self.target.layout() == other.target.layout() {
            return self.entry.has_same_values(other.entry);
        }
        let Some(order) = storage_order(&self.target) else { return Ok(true) };
        let as_stored = contiguous(&self.entry.read()?.permute(order)?)?;
        let others = convert(&other.entry.read()?, as_stored.dtype())?;
        let start = Footprint::of(self.target.layout()).start;
        let size = as_stored.dtype().size_in_bytes();
        bytes::with_bytes(&as_stored, |stored| {
            let own_at = |offset: usize| stored.chunks_exact(size).nth(offset.checked_sub(start)?);
            bytes::with_bytes(&others, |values| {
                let mut placed = other.target.strided_index().zip(values.chunks_exact(size));
                Ok(placed.all(|(offset, value)| own_at(offset).is_none_or(|own| own == value)))
            })
        })
    }
}

impl Load<'_> {
    /// The tensors that will be overwritten.
    pub fn targets(&self) -> impl Iterator<Item = &Tensor> {
        self.fills.iter().map(|fill| &fill.target)
    }

    /// For each tensor that will be overwritten, by its id, the file's.
    pub fn entries(&self) -> HashMap<TensorId, &Entry> {
        self.fills.iter().map(|fill| (fill.target.id(), fill.entry)).collect()
    }

    /// The model's path for the layer that the file has at `path`.
    pub fn renamed_layer(&self, path: &str) -> String {
        self.matching.renamed_layer(path)
    }

    pub fn run(self) -> Result<LoadReport> {
        for Fill { entry, target, .. } in &self.fills {
            entry.read_into(target)?;
        }
        Ok(self.matching.report)
    }
}
