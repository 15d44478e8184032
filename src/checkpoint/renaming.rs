//! The rules that change a name.

use std::collections::{BTreeMap, HashSet};

use candle_core::{Error, Result, bail};
use fancy_regex::{Regex, escape};

use super::load_options::LoadRule;

pub enum Renaming {
    Prefix { from: String, to: String },
    Part { from: Regex, to: String },
}

impl Renaming {
    /// `None` for a rule of another kind.
    pub fn of(rule: &LoadRule) -> Result<Option<Self>> {
        match rule {
            LoadRule::Rename(from, to) => Ok(Some(Self::Prefix { from: from.clone(), to: to.clone() })),
            LoadRule::RenamePart(from, to) => {
                let [from, to] = [from, to].map(|part| part.trim_matches('.'));
                if from.is_empty() {
                    bail!("{rule}: the part to rename must not be empty")
                }
                if to.matches('*').count() > from.matches('*').count() {
                    bail!("{rule}: the new part has a `*` that the old one lacks")
                }
                let pattern = Vec::from_iter(from.split('*').map(escape)).join("([^.]*)");
                let from = Regex::new(&format!(r"(?<=\.){pattern}\.")).map_err(Error::wrap)?;
                Ok(Some(Self::Part { from, to: template(to) }))
            }
            _ => Ok(None),
        }
    }

    /// `None` if the name stays as it is.
    pub fn apply(&self, name: &str) -> Option<String> {
        let renamed = match self {
            Self::Prefix { from, to } => format!("{to}{}", name.strip_prefix(from)?),
            Self::Part { from, to } => {
                // Between dots, the first part and the last are like any other.
                let dotted = format!(".{name}.");
                let replaced = from.try_replacen(&dotted, 0, to).ok()?;
                replaced.strip_prefix('.')?.strip_suffix('.')?.to_owned()
            }
        };
        (renamed != name).then_some(renamed)
    }
}

/// The replacement of a part and the dot after it, with a group's number for each `*`.
fn template(part: &str) -> String {
    if part.is_empty() {
        return String::new();
    }
    let mut template = String::new();
    for (group, text) in part.replace('$', "$$").split('*').enumerate() {
        if group > 0 {
            template += &format!("${{{group}}}");
        }
        template += text;
    }
    template + "."
}

/// The prefixes, of up to `most_parts` parts, whose removal or addition turns the most `unexpected` names into
/// `missing` ones. Each is a pair of the old prefix and the new, one of which is empty. Also returns how many names
/// each pair matches.
pub fn best_prefixes<'a>(
    unexpected: &[&'a str],
    missing: &[&'a str],
    most_parts: usize,
) -> (Vec<(&'a str, &'a str)>, usize) {
    let prefixes = |long: &[&'a str], short: &[&'a str]| {
        let short: HashSet<&str> = short.iter().copied().collect();
        let splits = |&name: &&'a str| name.match_indices('.').take(most_parts).map(|(dot, _)| name.split_at(dot + 1));
        Vec::from_iter(long.iter().flat_map(splits).filter(|(_, rest)| short.contains(rest)).map(|(prefix, _)| prefix))
    };
    let stripped = prefixes(unexpected, missing).into_iter().map(|prefix| (prefix, ""));
    let added = prefixes(missing, unexpected).into_iter().map(|prefix| ("", prefix));
    commonest(stripped.chain(added))
}

/// Those of `items` that occur most often, in order, and how often that is.
pub fn commonest<T: Ord>(items: impl Iterator<Item = T>) -> (Vec<T>, usize) {
    let mut counts = BTreeMap::new();
    for item in items {
        *counts.entry(item).or_insert(0) += 1;
    }
    let most = counts.values().copied().max().unwrap_or(0);
    (counts.into_iter().filter(|&(_, count)| count == most).map(|(item, _)| item).collect(), most)
}
