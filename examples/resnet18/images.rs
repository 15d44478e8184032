//! Pictures in folders, as the tensors that the model takes.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use image::imageops::FilterType;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader};

/// ImageNet's, for red, green and blue.
pub const MEAN: [f32; 3] = [0.485, 0.456, 0.406];
pub const STD: [f32; 3] = [0.229, 0.224, 0.225];

/// A folder with a subfolder for each class.
pub struct ImageFolder {
    /// In the order of their names, as torchvision numbers them.
    pub classes: Vec<String>,
    /// Each picture's file and class.
    pub samples: Vec<(PathBuf, u32)>,
}

impl ImageFolder {
    /// Hidden files and folders are left out, and so are files whose names aren't those of pictures.
    pub fn list(folder: &Path) -> Result<Self> {
        let mut classes = Vec::new();
        let mut samples = Vec::new();
        for class_folder in visible_entries(folder)?.into_iter().filter(|path| path.is_dir()) {
            let pictures = pictures_below(&class_folder)?;
            ensure!(!pictures.is_empty(), "{} has no pictures", class_folder.display());
            samples.extend(pictures.into_iter().map(|path| (path, classes.len() as u32)));
            classes.push(class_folder.file_name().unwrap_or_default().to_string_lossy().into_owned());
        }
        ensure!(classes.len() >= 2, "{} must have a subfolder for each of at least two classes", folder.display());
        Ok(Self { classes, samples })
    }
}

fn visible_entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
    let entries = entries.with_context(|| folder.display().to_string())?.into_iter();
    let visible = entries.filter(|entry| !entry.file_name().to_string_lossy().starts_with('.'));
    let mut paths = Vec::from_iter(visible.map(|entry| entry.path()));
    paths.sort();
    Ok(paths)
}

fn pictures_below(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut pictures = Vec::new();
    for path in visible_entries(folder)? {
        if path.is_dir() {
            pictures.extend(pictures_below(&path)?);
        } else if ImageFormat::from_path(&path).is_ok() {
            pictures.push(path);
        }
    }
    Ok(pictures)
}

/// The middle square of a picture, upright, as bytes of shape `(size, size, 3)`.
pub fn read_picture(path: &Path, size: u32) -> Result<Tensor> {
    let decode = || -> Result<DynamicImage> {
        let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
        let orientation = decoder.orientation()?;
        let mut picture = DynamicImage::from_decoder(decoder)?;
        picture.apply_orientation(orientation);
        Ok(picture)
    };
    let picture = decode().with_context(|| path.display().to_string())?;
    let side = picture.width().min(picture.height());
    let square = picture.crop_imm((picture.width() - side) / 2, (picture.height() - side) / 2, side, side);
    let pixels = square.resize_exact(size, size, FilterType::CatmullRom).into_rgb8().into_raw();
    Ok(Tensor::from_vec(pixels, (size as usize, size as usize, 3), &Device::Cpu)?)
}

/// Pictures from [`read_picture`] as one normalised batch of shape `(count, 3, size, size)`.
pub fn batch(pictures: &[&Tensor], device: &Device) -> candle_core::Result<Tensor> {
    let pixels = (Tensor::stack(pictures, 0)?.to_dtype(DType::F32)? / 255.0)?;
    let centred = pixels.broadcast_sub(&Tensor::new(&MEAN, &Device::Cpu)?)?;
    centred.broadcast_div(&Tensor::new(&STD, &Device::Cpu)?)?.to_device(device)?.permute((0, 3, 1, 2))
}
