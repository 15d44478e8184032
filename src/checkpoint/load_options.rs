//! What a load is asked to do, and what it did.

use std::collections::BTreeMap;

/// How to load a checkpoint.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LoadOptions {
    /// Whether a missing, unexpected or wrongly shaped tensor is an error (the default), or is skipped and reported.
    pub strict: bool,
    /// Pairs of a prefix of the file's names and its replacement, applied in order.
    pub renames: Vec<(String, String)>,
    /// Whether RReLU and Dropout layers go on drawing from where the saved ones stood (the default).
    pub random_state: bool,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self { strict: true, renames: Vec::new(), random_state: true }
    }
}

impl LoadOptions {
    /// Sets [`strict`](#structfield.strict).
    #[must_use]
    pub fn strict(self, strict: bool) -> Self {
        Self { strict, ..self }
    }

    /// Sets [`random_state`](#structfield.random_state).
    #[must_use]
    pub fn random_state(self, random_state: bool) -> Self {
        Self { random_state, ..self }
    }

    /// Reads each of the file's names that starts with `from` as if it started with `to`.
    #[must_use]
    pub fn rename(mut self, from: impl Into<String>, to: impl Into<String>) -> Self {
        self.renames.push((from.into(), to.into()));
        self
    }

    /// Drops a prefix, such as `module.` or `_orig_mod.`, from the file's names that have it.
    #[must_use]
    pub fn strip_prefix(self, prefix: impl Into<String>) -> Self {
        self.rename(prefix, "")
    }

    pub(crate) fn renamed(&self, name: &str) -> String {
        self.renames.iter().fold(name.to_owned(), |name, (from, to)| match name.strip_prefix(from) {
            Some(rest) => format!("{to}{rest}"),
            None => name,
        })
    }
}

/// What a load did.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct LoadReport {
    /// The model's tensors that were filled.
    pub loaded: Vec<String>,
    /// The model's tensors that the file lacks.
    pub missing: Vec<String>,
    /// The file's tensors that the model lacks.
    pub unexpected: Vec<String>,
    /// Tensors that have one shape in the file and another in the model.
    pub mismatched: Vec<String>,
    /// The file's metadata, less the crate's own records.
    pub metadata: BTreeMap<String, String>,
}
