//! What a load is asked to do.

use std::fmt;

/// How to load a checkpoint.
///
/// Rules say how a file may differ from the model, so that loading can stay strict about all else. Their patterns are
/// paths, in which `*` stands for any text, and match what is at that path or below it.
///
/// ```
/// # use candle_layers::LoadOptions;
/// let gpt2 = LoadOptions::transformers().transpose("*.c_attn").transpose("*.c_proj").transpose("*.c_fc");
/// let bert_with_a_new_head = LoadOptions::transformers().allow_missing("classifier");
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LoadOptions {
    /// Whether a missing, unexpected or wrongly shaped tensor is an error (the default), or is skipped and reported.
    pub strict: bool,
    /// Pairs of a prefix of the file's names and its replacement, applied in order.
    pub renames: Vec<(String, String)>,
    /// The other rules. Those that rename come after [`renames`](#structfield.renames), in order.
    pub rules: Vec<LoadRule>,
    /// Whether RReLU and Dropout layers resume their saved random streams (the default).
    pub random_state: bool,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self { strict: true, renames: Vec::new(), rules: Vec::new(), random_state: true }
    }
}

impl LoadOptions {
    /// Strict, but for what `transformers` tolerates in the files of its hub:
    ///
    /// - a base model's prefix, such as `bert.`, that only the file has or only the model;
    /// - `gamma` and `beta` for a norm's `weight` and `bias`;
    /// - `position_ids`, `token_type_ids`, `inv_freq` and stored attention masks, on either side alone;
    /// - a pooler or a task's head that the model has no layer for.
    ///
    /// A weight that the file lacks is still an error. So is an `lm_head` that the model lacks and that differs from
    /// its embedding, since the model may be using that in its place.
    pub fn transformers() -> Self {
        Self::default().with(LoadRule::Transformers)
    }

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

    /// Reads `from` as `to` wherever it stands in a name, from dot to dot. Each `*` in `from` stands for any text
    /// without a dot, which the `*` in its place in `to` repeats: `rename_part("layer_*", "blocks.*")`. An empty `to`
    /// drops the part.
    #[must_use]
    pub fn rename_part(self, from: impl Into<String>, to: impl Into<String>) -> Self {
        self.with(LoadRule::RenamePart(from.into(), to.into()))
    }

    /// Leaves out the file's tensors that match, before renaming or after.
    #[must_use]
    pub fn ignore(self, pattern: impl Into<String>) -> Self {
        self.with(LoadRule::Ignore(pattern.into()))
    }

    /// Lets the model's tensors that match keep their values, where the file lacks them.
    #[must_use]
    pub fn allow_missing(self, pattern: impl Into<String>) -> Self {
        self.with(LoadRule::AllowMissing(pattern.into()))
    }

    /// Transposes the file's matrices that match, before renaming or after. GPT-2 stores its linear weights so.
    #[must_use]
    pub fn transpose(self, pattern: impl Into<String>) -> Self {
        self.with(LoadRule::Transpose(pattern.into()))
    }

    fn with(mut self, rule: LoadRule) -> Self {
        self.rules.push(rule);
        self
    }

    pub(super) fn all_rules(&self) -> impl Iterator<Item = LoadRule> {
        let renames = self.renames.iter().map(|(from, to)| LoadRule::Rename(from.clone(), to.clone()));
        renames.chain(self.rules.iter().cloned())
    }
}

/// One way in which a file may differ from the model. It prints as the call that makes it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LoadRule {
    /// See [`LoadOptions::rename`].
    Rename(String, String),
    /// See [`LoadOptions::rename_part`].
    RenamePart(String, String),
    /// See [`LoadOptions::ignore`].
    Ignore(String),
    /// See [`LoadOptions::allow_missing`].
    AllowMissing(String),
    /// See [`LoadOptions::transpose`].
    Transpose(String),
    /// See [`LoadOptions::transformers`]. It sees the names as all other rules leave them.
    Transformers,
}

impl fmt::Display for LoadRule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Rename(prefix, to) if to.is_empty() => write!(f, "strip_prefix({prefix:?})"),
            Self::Rename(from, to) => write!(f, "rename({from:?}, {to:?})"),
            Self::RenamePart(from, to) => write!(f, "rename_part({from:?}, {to:?})"),
            Self::Ignore(pattern) => write!(f, "ignore({pattern:?})"),
            Self::AllowMissing(pattern) => write!(f, "allow_missing({pattern:?})"),
            Self::Transpose(pattern) => write!(f, "transpose({pattern:?})"),
            Self::Transformers => f.write_str("transformers()"),
        }
    }
}
