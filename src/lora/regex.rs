//! The regular expression of a config, compiled in bounded time and memory.

use candle_core::{Error, Result, bail};
use fancy_regex::{Expr, Regex, RegexBuilder};

/// Room for the paths of 10,000 layers, each spelt out.
const MAX_LIST_BYTES: usize = 1 << 20;
/// Any other may compile to a program for every few characters.
const MAX_BYTES: usize = 4 << 10;
/// For all those programs together.
const MAX_PROGRAM_BYTES: usize = 32 << 20;
/// Of nested counts, such as `(a{10}){10}`. They can loop that often without backtracking.
const MAX_REPEATS: usize = 1_000;
/// For all paths together, though each may have a few thousand.
const MAX_BACKTRACKS: usize = 10_000_000;

/// One that matches a path only from its start to its end, and is to be tried on so many `paths`.
pub fn whole_path_regex(pattern: &str, paths: usize) -> Result<Regex> {
    let is_list = !pattern.replace(r"\.", "").contains(['?', '*', '+', '{', '[', '\\']);
    let limit = if is_list { MAX_LIST_BYTES } else { MAX_BYTES };
    if pattern.len() > limit {
        bail!("it is longer than the limit of {limit} bytes")
    }
    // Alone first, so that an error's position refers to the user's text.
    let tree = Expr::parse_tree(pattern).map_err(Error::wrap)?;
    if repeats(&tree.expr) > MAX_REPEATS {
        bail!("its nested counts repeat more than the limit of {MAX_REPEATS} times")
    }
    let programs = if is_list { 1 } else { 1 + pattern.matches('(').count() + pattern.matches(r"\b").count() };
    RegexBuilder::new(&format!(r"\A(?:{pattern})\z"))
        .backtrack_limit((MAX_BACKTRACKS / paths.max(1)).clamp(4_000, 100_000))
        .delegate_size_limit(MAX_PROGRAM_BYTES / programs)
        .build()
        .map_err(Error::wrap)
}

/// How often its counts make its innermost part repeat.
fn repeats(expression: &Expr) -> usize {
    match expression {
        Expr::Repeat { child, lo, hi, .. } => {
            let count = if *hi == usize::MAX { *lo } else { *hi };
            count.max(1).saturating_mul(repeats(child))
        }
        Expr::Concat(parts) | Expr::Alt(parts) => parts.iter().map(repeats).max().unwrap_or(1),
        Expr::Group(inner) | Expr::AtomicGroup(inner) | Expr::LookAround(inner, _) => repeats(inner),
        Expr::Conditional { condition, true_branch, false_branch } => {
            repeats(condition).max(repeats(true_branch)).max(repeats(false_branch))
        }
        _ => 1,
    }
}
