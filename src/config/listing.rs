//! Names in an error.

/// The most characters of one name.
const LONGEST: usize = 300;

/// A user's text in quotes, cut short if it is long.
pub fn quoted(text: &str) -> String {
    let start = format!("{text:.LONGEST$}");
    format!("{start:?}{}", if start.len() < text.len() { "..." } else { "" })
}

/// The first few, and how many more there are.
pub fn listing(names: &[impl AsRef<str>]) -> String {
    const MOST: usize = 12;
    let clipped = names.iter().take(MOST).map(|name| format!("{:.LONGEST$}", name.as_ref()));
    let shown = Vec::from_iter(clipped).join(", ");
    if names.len() > MOST { format!("{shown} and {} more", names.len() - MOST) } else { shown }
}
