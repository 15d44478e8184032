//! What a check of a model's gradients found.

use std::fmt;

use crate::config::listing;

/// What [`check_gradients`](crate::check_gradients) found. Each trainable parameter is in one list.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use = "a fault is in the report, and is not an error"]
#[non_exhaustive]
pub struct GradientReport {
    /// Their gradients agree with finite differences.
    pub right: Vec<String>,
    /// The loss depends on them, but they get no gradient.
    pub missing: Vec<String>,
    /// Their gradients disagree with finite differences, or are not finite.
    pub wrong: Vec<String>,
    /// They get no gradient, and the loss doesn't move with them.
    pub unused: Vec<String>,
    /// They move the loss too little or too unevenly to tell. An attention key's bias, whose gradient is 0, is one.
    pub uncertain: Vec<String>,
}

impl GradientReport {
    /// Whether no gradient is missing or wrong.
    pub fn is_ok(&self) -> bool {
        self.missing.is_empty() && self.wrong.is_empty()
    }
}

impl fmt::Display for GradientReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { right, missing, wrong, unused, uncertain } = self;
        let others = [("missing", missing), ("wrong", wrong), ("unused", unused), ("uncertain", uncertain)];
        let count = right.len() + others.iter().map(|(_, names)| names.len()).sum::<usize>();
        write!(f, "{} of {count} gradients are right", right.len())?;
        for (kind, names) in others.iter().filter(|(_, names)| !names.is_empty()) {
            write!(f, "\n  {kind}: {}", listing(names))?;
        }
        Ok(())
    }
}
