//! Pictures, as the tensors that the model takes.

use std::fs;
use std::io::Cursor;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use image::imageops::FilterType;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::options::DecoderOptions;

/// ImageNet's, for red, green and blue.
pub const MEAN: [f32; 3] = [0.485, 0.456, 0.406];
pub const STD: [f32; 3] = [0.229, 0.224, 0.225];

/// The middle square of a picture, upright, as bytes of shape `(size, size, 3)`.
pub fn read_picture(path: &Path, size: u32) -> Result<Tensor> {
    let decode = || -> Result<DynamicImage> {
        let bytes = fs::read(path)?;
        let reader = ImageReader::new(Cursor::new(&bytes)).with_guessed_format()?;
        ensure!(reader.format() != Some(ImageFormat::Jpeg) || !ends_early(&bytes), "the file is cut short");
        let mut decoder = reader.into_decoder()?;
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

/// `image` fills the missing part of a JPEG with grey, and says nothing.
fn ends_early(jpeg: &[u8]) -> bool {
    let strict = DecoderOptions::default().set_strict_mode(true);
    JpegDecoder::new_with_options(Cursor::new(jpeg), strict).decode().is_err_and(|error| error.is_recoverable_eof())
}

/// Pictures from [`read_picture`] as one normalised batch of shape `(count, 3, size, size)`.
pub fn batch(pictures: &[&Tensor], device: &Device) -> candle_core::Result<Tensor> {
    let pixels = (Tensor::stack(pictures, 0)?.to_dtype(DType::F32)? / 255.0)?;
    let centred = pixels.broadcast_sub(&Tensor::new(&MEAN, &Device::Cpu)?)?;
    centred.broadcast_div(&Tensor::new(&STD, &Device::Cpu)?)?.to_device(device)?.permute((0, 3, 1, 2))
}
