//! Patterns of dotted paths.

use std::collections::HashMap;

use wildmatch::WildMatch;

/// A path, in which `*` stands for any text. It matches what is at that path, and all below it.
pub struct PathPattern(WildMatch);

impl PathPattern {
    pub fn new(pattern: &str) -> Self {
        Self(WildMatch::new(pattern.trim_end_matches('.')))
    }

    pub fn matches(&self, name: &str) -> bool {
        ancestors(name).any(|path| self.0.matches(path))
    }
}

/// Finds the names that each of many patterns matches, without trying every one.
pub struct PathIndex<'a> {
    names: Vec<&'a str>,
    /// The indexes of the names that have each part.
    by_part: HashMap<&'a str, Vec<usize>>,
}

impl<'a> PathIndex<'a> {
    pub fn new(names: Vec<&'a str>) -> Self {
        let mut by_part = HashMap::<_, Vec<_>>::new();
        for (index, name) in names.iter().enumerate() {
            name.split('.').for_each(|part| by_part.entry(part).or_default().push(index));
        }
        Self { names, by_part }
    }

    /// The indexes of the names that `pattern` matches. One may come more than once.
    pub fn matches(&self, pattern: &str) -> Vec<usize> {
        // A part without a wildcard must be a part of the name too.
        let literal = pattern.trim_end_matches('.').split('.').filter(|part| !part.contains(['*', '?']));
        let rarest =
            literal.map(|part| self.by_part.get(part).map_or(&[][..], Vec::as_slice)).min_by_key(|names| names.len());
        let mut found = rarest.map_or_else(|| Vec::from_iter(0..self.names.len()), Vec::from);
        let pattern = PathPattern::new(pattern);
        found.retain(|&index| pattern.matches(self.names[index]));
        found
    }
}

/// The paths of the layers above `path`, from the outermost on, and then itself.
pub fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('.').map(|(dot, _)| &path[..dot]).chain([path])
}

/// Whether `parts` are the last of `path`, from a dot on.
pub fn ends_in(path: &str, parts: &str) -> bool {
    path.strip_suffix(parts).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// The path of the layer that holds the tensor at `path`.
pub fn layer_of(path: &str) -> &str {
    path.rsplit_once('.').map_or("", |(layer, _)| layer)
}
