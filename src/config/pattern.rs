//! Patterns of dotted paths.

use wildmatch::WildMatch;

/// A path, in which `*` stands for any text. It matches what is at that path, and all below it.
pub struct PathPattern(WildMatch);

impl PathPattern {
    pub fn new(pattern: &str) -> Self {
        Self(WildMatch::new(pattern.trim_end_matches('.')))
    }

    pub fn matches(&self, name: &str) -> bool {
        let mut ancestors = name.match_indices('.').map(|(dot, _)| &name[..dot]);
        self.0.matches(name) || ancestors.any(|path| self.0.matches(path))
    }
}

/// Whether `parts` are the last of `path`, from a dot on.
pub fn ends_in(path: &str, parts: &str) -> bool {
    path.strip_suffix(parts).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}
