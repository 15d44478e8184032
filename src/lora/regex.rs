//! The regular expression of a config, compiled in bounded time and memory.

use candle_core::{Error, Result, bail};
use fancy_regex::{Expr, Regex, RegexBuilder};

/// Room for the paths of 10,000 layers, each spelt out.
const MAX_LIST_BYTES: usize = 1 << 20;
/// Any other may compile to a program for every few characters.
const MAX_BYTES: usize = 4 << 10;
const MAX_PROGRAM_BYTES: usize = 1 << 20;
/// For each path.
const MAX_BACKTRACKS: usize = 100_000;

/// One that matches a path only from its start to its end.
pub fn whole_path_regex(pattern: &str) -> Result<Regex> {
    let is_list = !pattern.replace(r"\.", "").contains(['?', '*', '+', '{', '[', '\\']);
    let limit = if is_list { MAX_LIST_BYTES } else { MAX_BYTES };
    if pattern.len() > limit {
        bail!("it is longer than the limit of {limit} bytes")
    }
    // Alone first, so that an error's position refers to the user's text.
    Expr::parse_tree(pattern).map_err(Error::wrap)?;
    let mut builder = RegexBuilder::new(&format!(r"\A(?:{pattern})\z"));
    builder.backtrack_limit(MAX_BACKTRACKS);
    builder.delegate_size_limit(if is_list { 64 * MAX_LIST_BYTES } else { MAX_PROGRAM_BYTES });
    builder.build().map_err(Error::wrap)
}
