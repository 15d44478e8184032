//! The patches that a kernel meets as it slides over an image, and their sum back into one.

use candle_core::{Result, Shape, Tensor};

use super::indexing::slice_places;
use super::places;
use super::rearrange::ids_on;
use super::views::reshape;
use crate::backend::{Places, Slide};
use crate::tensor::check_size;

/// From `(batch, channels, height, width)` to `(batch, channels · taps, patches)`.
pub fn patches(name: &'static str, x: &Tensor, slides @ [down, across]: [Slide; 2]) -> Result<Tensor> {
    let (batch, channels, height, width) = x.dims4()?;
    let planes = reshape(x, (batch, channels, height * width))?;
    let values = places::read(&pixels_met(name, &planes, slides)?, &planes)?;
    reshape(&values, (batch, channels * down.kernel * across.kernel, down.output * across.output))
}

/// The transpose of [`patches`]: each pixel is the sum of its copies.
pub fn add_patches(name: &'static str, x: &Tensor, slides @ [down, across]: [Slide; 2]) -> Result<Tensor> {
    let (batch, rows, count) = x.dims3()?;
    let taps = down.kernel * across.kernel;
    let image = [batch, rows / taps, down.input, across.input];
    check_size(&image)?;
    let values = reshape(x, (batch, rows / taps, taps * count))?;
    let planes = Shape::from((batch, rows / taps, down.input * across.input));
    reshape(&places::sum(&pixels_met(name, &values, slides)?, None, &planes, &values)?, &image)
}

/// For each tap and then each patch, its pixel in a plane. Padding is out of range, which reads 0 and writes nothing.
fn pixels_met(name: &'static str, like: &Tensor, [down, across]: [Slide; 2]) -> Result<Places> {
    check_size(&[down.kernel, across.kernel, down.output, across.output])?;
    let patches = down.output * across.output;
    let pixel = |position: usize| {
        let (tap, patch) = (position / patches, position % patches);
        let row = down.element(patch / across.output, tap / across.kernel)?;
        let column = across.element(patch % across.output, tap % across.kernel)?;
        Some((row * across.input + column) as i64)
    };
    let ids = (0..down.kernel * across.kernel * patches).map(|position| pixel(position).unwrap_or(-1));
    slice_places(name, like, &ids_on(name, like.device(), ids)?, 2)
}
