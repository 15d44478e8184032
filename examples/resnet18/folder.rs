//! A folder with a subfolder of pictures for each class.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use image::ImageFormat;

pub struct Class {
    pub name: String,
    pub pictures: Vec<PathBuf>,
    /// Those whose names aren't of a format that can be read.
    pub other_files: Vec<PathBuf>,
}

/// In the order of their names, as torchvision numbers them.
pub fn classes(folder: &Path) -> Result<Vec<Class>> {
    let mut classes = Vec::new();
    for path in visible_entries(folder)?.into_iter().filter(|path| path.is_dir()) {
        let is_picture = |file: &PathBuf| ImageFormat::from_path(file).is_ok_and(|format| format.reading_enabled());
        let (pictures, other_files): (Vec<_>, _) = files_below(&path)?.into_iter().partition(is_picture);
        ensure!(!pictures.is_empty(), "{} has no JPEG, PNG, WebP or BMP pictures", path.display());
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        classes.push(Class { name, pictures, other_files });
    }
    ensure!(classes.len() >= 2, "{} must have a subfolder for each of at least two classes", folder.display());
    Ok(classes)
}

fn visible_entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
    let entries = entries.with_context(|| folder.display().to_string())?.into_iter();
    let is_hidden = |name: &str| name.starts_with('.') || name == "__MACOSX";
    let visible = entries.filter(|entry| !is_hidden(&entry.file_name().to_string_lossy()));
    let mut paths = Vec::from_iter(visible.map(|entry| entry.path()));
    paths.sort();
    Ok(paths)
}

fn files_below(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in visible_entries(folder)? {
        if path.is_dir() {
            files.extend(files_below(&path)?);
        } else {
            files.push(path);
        }
    }
    Ok(files)
}
