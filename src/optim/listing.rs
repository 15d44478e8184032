//! Names in an error.

/// The first few, and how many more there are.
pub fn listing(names: &[impl AsRef<str>]) -> String {
    const MOST: usize = 12;
    let shown = Vec::from_iter(names.iter().take(MOST).map(AsRef::as_ref)).join(", ");
    if names.len() > MOST { format!("{shown} and {} more", names.len() - MOST) } else { shown }
}
