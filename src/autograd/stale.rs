//! Finds a variable that was written after one of candle's ops had read it. Our own ops check what they saved.

use std::collections::{BTreeMap, HashSet};

use candle_core::{Result, Tensor, bail};

use crate::tensor::{Time, last_write, storage_address};

/// What to do about any stale tensor.
pub const REMEDY: &str = "run the backward pass before an optimiser's step, a load or any other write, \
                          or run the forward pass again after it";

/// `graph` has the tensors of a backward pass, and `variables` are those that its ops read.
///
/// candle doesn't show which op reads what. So a variable is stale if the graph computed anything from it before its
/// last write.
pub fn check_variables<'a>(graph: impl Iterator<Item = &'a Tensor>, variables: &[&Tensor]) -> Result<()> {
    // A view, such as a tied weight's, reads nothing and may be kept for good.
    let storages: HashSet<usize> = variables.iter().copied().map(storage_address).collect();
    let is_computed = |tensor: &&Tensor| !tensor.is_variable() && !storages.contains(&storage_address(tensor));
    let writes = Vec::from_iter(variables.iter().copied().map(last_write));
    let latest_write = writes.iter().copied().max().unwrap_or_default();
    let older = graph.filter(|tensor| Time::of(tensor) < latest_write);
    let mut older = Vec::from_iter(older.filter(is_computed));
    older.sort_by_key(|tensor| Time::of(tensor));

    // All the writes of one step come after the same tensors, so they share one search.
    let mut by_older_count = BTreeMap::<usize, Vec<&Tensor>>::new();
    for (&variable, written) in variables.iter().zip(writes) {
        by_older_count.entry(older.partition_point(|tensor| Time::of(tensor) < written)).or_default().push(variable);
    }
    for (count, variables) in by_older_count {
        let mut sources = HashSet::new();
        for tensor in older[..count].iter().rev() {
            if !sources.contains(&tensor.id()) {
                sources.extend(tensor.sorted_nodes().into_iter().map(Tensor::id));
            }
        }
        if let Some(stale) = variables.iter().find(|variable| sources.contains(&variable.id())) {
            bail!(
                "backward: one of candle's ops read a variable of shape {:?}, which has changed since; {REMEDY}",
                stale.dims()
            )
        }
    }
    Ok(())
}
