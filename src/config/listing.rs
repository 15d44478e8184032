//! Names in an error.

/// The first few, and how many more there are.
pub fn listing(names: &[impl AsRef<str>]) -> String {
    const MOST: usize = 12;
    const LONGEST: usize = 300;
    let clipped = names.iter().take(MOST).map(|name| format!("{:.LONGEST$}", name.as_ref()));
    let shown = Vec::from_iter(clipped).join(", ");
    if names.len() > MOST { format!("{shown} and {} more", names.len() - MOST) } else { shown }
}
