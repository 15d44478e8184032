//! What a load did.

use std::collections::BTreeMap;
use std::fmt;

use super::load_options::LoadRule;
use crate::autograd::Detach;
use crate::config::listing;

/// What a load did. It prints as a short summary.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct LoadReport {
    /// The model's tensors that were filled.
    pub loaded: Vec<String>,
    /// The model's tensors that the file lacks, and that no rule excuses.
    pub missing: Vec<String>,
    /// The file's tensors that the model lacks, and that no rule ignores.
    pub unexpected: Vec<String>,
    /// Tensors that have one shape in the file and another in the model.
    pub mismatched: Vec<String>,
    /// What each rule did, in order.
    pub rules: Vec<RuleReport>,
    /// The file's metadata, less the crate's own records.
    pub metadata: BTreeMap<String, String>,
}

impl Detach for LoadReport {
    fn detached(self) -> Self {
        self
    }
}

/// What one rule of a load did.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct RuleReport {
    /// The rule.
    pub rule: LoadRule,
    /// Names before the rule, and after it.
    pub renamed: Vec<(String, String)>,
    /// The file's tensors that were read transposed.
    pub transposed: Vec<String>,
    /// The file's tensors that were left out.
    pub ignored: Vec<String>,
    /// The model's tensors that the file lacks, and that keep their initial values.
    pub excused: Vec<String>,
}

impl RuleReport {
    pub(super) fn new(rule: LoadRule) -> Self {
        Self { rule, renamed: Vec::new(), transposed: Vec::new(), ignored: Vec::new(), excused: Vec::new() }
    }

    pub(super) fn did_nothing(&self) -> bool {
        self.renamed.is_empty() && self.transposed.is_empty() && self.ignored.is_empty() && self.excused.is_empty()
    }
}

impl fmt::Display for LoadReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "loaded {} tensors", self.loaded.len())?;
        let skipped = [("missing", &self.missing), ("unexpected", &self.unexpected), ("wrong shape", &self.mismatched)];
        for (kind, names) in skipped.iter().filter(|(_, names)| !names.is_empty()) {
            write!(f, "\n  {kind}: {}", listing(names))?;
        }
        self.rules.iter().try_for_each(|rule| write!(f, "\n  {rule}"))
    }
}

impl fmt::Display for RuleReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut actions = Vec::new();
        if let Some((from, to)) = self.renamed.first() {
            actions.push(format!("renamed {}, such as {from} to {to}", self.renamed.len()));
        }
        if let Some(name) = self.transposed.first() {
            actions.push(format!("transposed {}, such as {name}", self.transposed.len()));
        }
        if !self.ignored.is_empty() {
            actions.push(format!("ignored {}", listing(&self.ignored)));
        }
        if !self.excused.is_empty() {
            actions.push(format!("excused {}", listing(&self.excused)));
        }
        if self.did_nothing() {
            actions.push("did nothing".into());
        }
        write!(f, "{} {}", self.rule, actions.join("; "))
    }
}
